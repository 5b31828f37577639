//! A corpus as input to native replay.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_redo::{Directory, Handover, Options};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{History, Lsn, Reader, Timeline};

const CHUNK: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Checkpoint {
    pub redo: Lsn,
    pub record: Lsn,
}

/// A plain base backup and a plain archive, which is followed along its newest timeline.
pub struct Archive {
    wal: PathBuf,
    pub control: ControlFile,
    pub label: BackupLabel,
    history: History,
}

impl Archive {
    pub fn open(base: &Path, wal: &Path) -> Result<Self> {
        let control = ControlFile::parse(&fs::read(base.join(ControlFile::PATH))?)?;
        let label = BackupLabel::parse(&fs::read(base.join(BackupLabel::PATH))?)?;
        let mut history = History::root(label.timeline);
        for timeline in label.timeline.0 + 1.. {
            let Ok(content) = fs::read(wal.join(format!("{timeline:08X}.history"))) else { break };
            history = History::parse(Timeline(timeline), &content)?;
        }
        Ok(Self { wal: wal.to_owned(), control, label, history })
    }

    /// The WAL from the segment in which the backup starts. It ends in an error at the first absent segment.
    pub fn chunks(&self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let size = self.control.segment_size();
        (size.number_of(self.label.start)..).flat_map(move |number| {
            let file = File::open(self.wal.join(self.history.segment(number, size).name(size).to_string()));
            (0..size.bytes() / CHUNK).map(move |_| {
                let mut chunk = Vec::with_capacity(CHUNK as usize);
                file.as_ref().map_err(io::Error::kind)?.take(CHUNK).read_to_end(&mut chunk)?;
                Ok(chunk)
            })
        })
    }

    /// The checkpoints whose redo pointer is past the backup's end and whose record is before the restore point `end`.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let mut backup_end = self.label.from_standby.then(|| self.control.min_recovery_point());
        let (mut reader, mut found) = (Reader::new(), Vec::new());
        for chunk in self.chunks() {
            let chunk = chunk.context("the archive ends before the restore point")?;
            let mut records = reader.feed(&chunk);
            while let Some(record) = records.next_record()? {
                match xlog::parse(&record)?.map(Xlog::widen) {
                    Some(Xlog::BackupEnd { start }) if start == self.label.start => {
                        backup_end = Some(record.end())
                    }
                    Some(Xlog::FullCheckpoint { checkpoint, .. }) => {
                        let redo = Lsn(checkpoint.redo.get());
                        if backup_end.is_some_and(|end| end <= redo) {
                            found.push(Checkpoint { redo, record: record.lsn() });
                        }
                    }
                    Some(Xlog::RestorePoint { name: b"end", .. }) => return Ok(found),
                    _ => {}
                }
            }
        }
        bail!("the archive has no restore point")
    }

    pub fn options(&self, checkpoint: Checkpoint, jobs: usize, memory: usize) -> Options {
        let Checkpoint { redo, record: checkpoint } = checkpoint;
        let (control, label) = (self.control.clone(), self.label.clone());
        Options { control, label, tablespaces: Vec::new(), redo, checkpoint, jobs, memory }
    }

    /// Rolls `data`, a copy of the base backup, forward. New tablespaces are put beside it.
    pub fn replay(&self, data: &Path, options: &Options) -> Result<Handover> {
        fs::remove_file(data.join(ControlFile::PATH))?;
        let storage = Directory::new(data, |oid, _| Ok(data.with_extension(format!("tablespace{oid}"))))?;
        let handover = pgreel_redo::replay(&storage, self.chunks(), options)?;
        fs::write(data.join(BackupLabel::PATH), handover.label.format(self.control.segment_size()))?;
        fs::write(data.join(ControlFile::PATH), handover.control.to_bytes())?;
        Ok(handover)
    }
}
