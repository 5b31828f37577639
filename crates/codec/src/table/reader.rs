//! Unpacks a batch, and hands out its rows.

use prefetch_index::prefetch_index;

use super::stripe::{self, LANE, STRIPE};
use super::{Allowance, Channel, Cut, MAX_BATCH, MAX_FOOT, MAX_HEAD, MAX_TABLES, copy};
use crate::input::{Input, Result, ensure, scratch};
use crate::lz::Zstd;

/// Each table is read in order, but there are more of them than the processor follows by itself.
const AHEAD: usize = 256;

/// What is left of one table.
#[derive(Clone, Default)]
struct Table<'a> {
    cut: Cut,
    cells: &'a [u8],
    text: &'a [u8],
}

impl Table<'_> {
    #[inline(always)]
    fn read(&mut self, row: &mut [u8]) -> Option<()> {
        prefetch_index(self.cells, AHEAD);
        let cell = self.cells.split_off(..self.cut.width())?;
        if row.len() <= self.cut.head {
            copy(row, &cell[..row.len()]);
            return Some(());
        }
        self.read_long(cell, row)
    }

    fn read_long(&mut self, cell: &[u8], row: &mut [u8]) -> Option<()> {
        prefetch_index(self.text, AHEAD);
        let (start, end) = self.cut.middle(row.len());
        let (front, foot) = row.split_at_mut(end);
        let (head, middle) = front.split_at_mut(start);
        copy(head, &cell[..start]);
        middle.copy_from_slice(self.text.split_off(..middle.len())?);
        copy(foot, &cell[cell.len() - foot.len()..]);
        Some(())
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    cells: Vec<u8>,
    stripes: stripe::Decoder,
}

impl Reader {
    /// Unpacks the batch at the start of `input`. `text` is scratch space.
    pub fn read<'a>(
        &'a mut self,
        zstd: &mut Zstd,
        text: &'a mut Vec<u8>,
        allowance: &mut Allowance,
        input: &mut Input,
    ) -> Result<Batch<'a>> {
        let count = input.number(MAX_TABLES)?;
        let (cells_len, text_len) = (input.number(MAX_BATCH)?, input.number(MAX_BATCH)?);
        ensure(allowance.spend(cells_len + text_len, count), "a batch is too large")?;
        let directory_len = input.number(text_len)?;
        let text = scratch(text, text_len);
        zstd.decompress(input.counted()?, text)?;
        let (middles, directory) = text.split_at(text_len - directory_len);
        let (mut middles, mut directory) = (Input(middles), Input(directory));

        let mut free = scratch(&mut self.cells, cells_len);
        let mut tables = Vec::with_capacity(count);
        while tables.len() < count {
            let skipped = directory.number(count - tables.len() - 1)?;
            tables.resize(tables.len() + skipped, Table::default());
            let head = directory.number(MAX_HEAD / LANE)? * LANE;
            let cut = Cut { head, foot: directory.number(MAX_FOOT / LANE)? * LANE };
            let mut cells: &mut [u8] = &mut [];
            if let Some(most) = free.len().checked_div(cut.width()) {
                (cells, free) = free.split_at_mut(directory.number(most)? * cut.width());
                for stripe in cells.chunks_mut(STRIPE * cut.width()) {
                    self.stripes.decode(zstd, input, cut.width(), stripe)?;
                }
            }
            tables.push(Table { cut, cells, text: middles.bytes(directory.number(usize::MAX)?)? });
        }
        ensure(
            free.is_empty() && middles.0.is_empty() && directory.0.is_empty(),
            "a directory does not add up",
        )?;
        Ok(Batch { tables, failed: false })
    }
}

pub(crate) struct Batch<'a> {
    tables: Vec<Table<'a>>,
    failed: bool,
}

impl Batch<'_> {
    /// Fails if anything handed out so far was junk.
    pub fn check(&self) -> Result<()> {
        ensure(!self.failed, "its tables contradict each other")
    }

    /// Fails unless every row was handed out.
    pub fn finish(self) -> Result<()> {
        self.check()?;
        ensure(
            self.tables.iter().all(|table| table.cells.is_empty() && table.text.is_empty()),
            "rows are left over",
        )
    }
}

impl Channel for Batch<'_> {
    const ENCODING: bool = false;

    #[inline(always)]
    fn row(&mut self, table: usize, row: &mut [u8]) {
        if !row.is_empty() && self.tables.get_mut(table).and_then(|table| table.read(row)).is_none() {
            self.failed = true;
        }
    }

    fn rows<const N: usize>(&mut self, table: usize, rows: &mut [[u8; N]]) {
        if let Some(table) = self.tables.get_mut(table)
            && table.cut.width() == N
            && let Some(cells) = table.cells.split_off(..rows.len() * N)
        {
            return rows.as_flattened_mut().copy_from_slice(cells);
        }
        rows.iter_mut().for_each(|row| self.row(table, row));
    }

    #[inline(always)]
    fn predicted(&mut self, table: usize, row: &mut [u8], shift: impl Fn(&mut [u8], i32)) {
        self.row(table, row);
        shift(row, 1);
    }

    fn fail(&mut self) {
        self.failed = true;
    }
}
