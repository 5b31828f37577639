//! Getting the pages that files lack, object by object, so that each pack is downloaded and decoded once.

use anyhow::Result;
use pgreel_base::parallel;
use pgreel_repo::backup::{PAGE_SIZE, Page};
use pgreel_snapshot::PageReader;

use super::output::OutputFile;

/// Consecutive pages of a file, with their offset.
pub(super) type Run<'a> = (u64, &'a [u8]);

/// A page that is to be written.
pub(super) struct Wanted {
    pub page: Page,
    /// An index into the files that are being filled.
    pub file: u32,
    pub number: u32,
}

pub(super) fn lacking<'f>(
    reader: &PageReader,
    files: &[&OutputFile<'f>],
    take: &(impl Fn(&OutputFile<'f>, &[Run]) -> Result<()> + Sync),
) -> Result<()> {
    let threads = reader.cluster().repository().transfers();
    let of_file = |(index, file): (u32, &&OutputFile)| {
        let (pages, lacking) = (reader.cluster().load_map(file.map, file.size)?, file.lacking().clone());
        let wanted = |number: u32| Wanted { page: pages[number as usize], file: index, number };
        anyhow::Ok(lacking.within(0..u32::MAX).map(wanted).collect::<Vec<_>>())
    };
    let wanted = parallel::map((0..).zip(files), threads, of_file)?.into_iter().flatten().collect();
    pages(reader, files, wanted, take)
}

pub(super) fn pages<'f>(
    reader: &PageReader,
    files: &[&OutputFile<'f>],
    mut wanted: Vec<Wanted>,
    take: &(impl Fn(&OutputFile<'f>, &[Run]) -> Result<()> + Sync),
) -> Result<()> {
    wanted.sort_unstable_by_key(|wanted| wanted.page.address);
    let object_of = |pack: &&[Wanted]| reader.packs.stored_in(pack[0].page.address.pack);
    let mut by_pack: Vec<&[Wanted]> =
        wanted.chunk_by(|a, b| a.page.address.pack == b.page.address.pack).collect();
    by_pack.sort_by_cached_key(object_of);
    let mut by_object: Vec<&[&[Wanted]]> = by_pack.chunk_by(|a, b| object_of(a) == object_of(b)).collect();
    by_object.sort_by_key(|packs| std::cmp::Reverse(packs.iter().map(|pack| pack.len()).sum::<usize>()));
    parallel::map(by_object, reader.cluster().repository().transfers(), |packs| {
        let group: Vec<&Wanted> = packs.iter().copied().flatten().collect();
        let pages: Vec<Page> = group.iter().map(|wanted| wanted.page).collect();
        reader.read(&pages, |frame, places| {
            for of_file in places.chunk_by(|(a, _), (b, _)| group[*a].file == group[*b].file) {
                let (file, mut runs) = (files[group[of_file[0].0].file as usize], Vec::new());
                for run in of_file.chunk_by(|(a, left), (b, right)| {
                    group[*a].number + 1 == group[*b].number && left.end == right.start
                }) {
                    let offset = u64::from(group[run[0].0].number) * PAGE_SIZE as u64;
                    let content = &frame[run[0].1.start..run[run.len() - 1].1.end];
                    if content.len() as u64 != ((run.len() * PAGE_SIZE) as u64).min(file.size - offset) {
                        return Err(reader.packs.misfit(group[run[0].0].page.address.pack).into());
                    }
                    runs.push((offset, content));
                }
                runs.sort_unstable_by_key(|(offset, _)| *offset);
                take(file, &runs)?;
            }
            anyhow::Ok(())
        })
    })
    .map(drop)
}
