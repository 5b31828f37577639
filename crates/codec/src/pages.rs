//! A frame of relation pages. Nothing says which relation each is from, so they are grouped by their looks.

use pgreel_wal::PAGE_SIZE;

use crate::Store;
use crate::input::{Input, Result, ensure, put_number, scratch};
use crate::lz::Effort;
use crate::model::page::{self, Page, PageModel, Relation};
use crate::table::{Allowance, Channel};

/// The tables of each page's group, and of bytes too few for a page. The groups' own tables follow.
const GROUPS: usize = 0;
const TAIL: usize = 1;
const MAX_GROUPS: usize = 256;

#[derive(Default)]
pub(crate) struct PagesCoder {
    model: PageModel,
    groups: Vec<Relation>,
    signatures: Vec<u32>,
    page: Vec<u8>,
}

impl PagesCoder {
    pub fn encode(&mut self, store: &mut Store, frame: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let mut allowance = Allowance::for_frame(frame.len());
        let mut pages = frame.chunks(PAGE_SIZE).peekable();
        let mut copy = std::mem::take(&mut self.page);
        while pages.peek().is_some() {
            self.groups.clear();
            self.signatures.clear();
            let mut count = 0;
            while let Some(page) = pages.next_if(|_| !store.writer.is_full(PAGE_SIZE)) {
                let copy = scratch(&mut copy, page.len());
                copy.copy_from_slice(page);
                self.code(&mut store.writer, copy);
                count += 1;
            }
            put_number(out, count);
            store.write(Effort::Quick, &mut allowance, out)?;
        }
        self.page = copy;
        Some(())
    }

    pub fn decode(&mut self, store: &mut Store, input: &mut Input, frame: &mut [u8]) -> Result<()> {
        let mut allowance = Allowance::for_frame(frame.len());
        let mut pages = frame.chunks_mut(PAGE_SIZE);
        while pages.len() > 0 {
            let count = input.number(pages.len())?;
            ensure(count > 0, "a batch has no pages")?;
            let mut batch = store.read(&mut allowance, input)?;
            self.groups.clear();
            pages.by_ref().take(count).for_each(|page| self.code(&mut batch, page));
            batch.finish()?;
        }
        Ok(())
    }

    fn code(&mut self, io: &mut impl Channel, bytes: &mut [u8]) {
        if bytes.len() < PAGE_SIZE {
            return io.row(TAIL, bytes);
        }
        let [group] = io.choice(GROUPS, || [self.group_of(bytes)]).map(usize::from);
        while self.groups.len() <= group {
            self.groups.push(Relation::new(TAIL + 1 + self.groups.len() * page::TABLES));
        }
        self.model.code(io, &mut self.groups[group], Page { bytes, hole: 0, block: 0 });
    }

    fn group_of(&mut self, page: &[u8]) -> u8 {
        let signature = page::signature(page);
        let group = self.signatures.iter().position(|&known| known == signature).unwrap_or_else(|| {
            self.signatures.truncate(MAX_GROUPS - 1);
            self.signatures.push(signature);
            self.signatures.len() - 1
        });
        group as u8
    }
}
