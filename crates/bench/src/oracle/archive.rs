//! A corpus as input to native replay.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_redo::{Directory, Handover, Options};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{History, Lsn, Reader, Record, Timeline};

const CHUNK: u64 = 256 << 10;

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
        let mut found = Vec::new();
        self.find(|record| {
            match xlog::parse(record)?.map(Xlog::widen) {
                Some(Xlog::BackupEnd { start }) if start == self.label.start => {
                    backup_end = Some(record.end())
                }
                Some(Xlog::FullCheckpoint { checkpoint, .. }) => {
                    let redo = Lsn(checkpoint.redo.get());
                    if backup_end.is_some_and(|end| end <= redo) {
                        found.push(Checkpoint { redo, record: record.lsn() });
                    }
                }
                Some(Xlog::RestorePoint { name: b"end", .. }) => return Ok(Some(())),
                _ => {}
            }
            Ok(None)
        })?;
        Ok(found)
    }

    /// Shows `visit` each record from the backup's start on, until it gives an answer.
    pub fn find<T>(&self, mut visit: impl FnMut(&Record) -> Result<Option<T>>) -> Result<T> {
        let mut reader = Reader::new();
        for chunk in self.chunks() {
            let chunk = chunk.context("the archive ends early")?;
            let mut records = reader.feed(&chunk);
            while let Some(record) = records.next_record()? {
                if record.lsn() >= self.label.start
                    && let Some(answer) = visit(&record)?
                {
                    return Ok(answer);
                }
            }
        }
        bail!("the archive ends early")
    }

    /// Rolls `data`, a copy of the base backup, forward. New tablespaces are put beside it.
    pub fn replay(
        &self,
        data: &Path,
        checkpoint: Checkpoint,
        jobs: usize,
        memory: usize,
    ) -> Result<Handover> {
        let (control, label, size) = (self.control.clone(), self.label.clone(), self.control.segment_size());
        let options = Options { control, label, tablespaces: Vec::new(), filter: None, jobs, memory };
        fs::remove_file(data.join(ControlFile::PATH))?;
        let storage = Directory::new(data, |oid, _| Ok(data.with_extension(format!("tablespace{oid}"))))?;
        let handover = pgreel_redo::replay(&storage, &options, |mut replay| {
            let sorter = replay.sorter(checkpoint.redo);
            let addresses = (size.start_of(size.number_of(self.label.start)).0..).step_by(CHUNK as usize);
            let frames = addresses
                .zip(self.chunks())
                .map(|(address, pages)| Ok(sorter.pages(Lsn(address), &mut pages?)));
            replay.apply(&sorter, frames)?;
            let wanted = |record: &Record| {
                Ok((record.lsn() == checkpoint.record).then(|| (record.end(), record.bytes().to_vec())))
            };
            let (end, bytes) = self.find(wanted)?;
            anyhow::Ok(replay.hand_over(&Record::parse(checkpoint.record, end, &bytes)?)?)
        })?;
        fs::write(data.join(BackupLabel::PATH), handover.label.format(size))?;
        fs::write(data.join(ControlFile::PATH), handover.control.to_bytes())?;
        Ok(handover)
    }
}
