//! Collects rows, and stores them as a batch.

use super::plan::{Plan, Planner};
use super::stripe::{self, LANE, STRIPE};
use super::{Allowance, Channel, MAX_TABLES, copy};
use crate::input::{put_number, scratch};
use crate::lz::{Effort, Zstd};

/// A batch is stored once its rows weigh this much: enough for a usual segment to make one.
const FULL: usize = 19 << 20;
/// Row buffers are kept for the next batch up to this capacity in all.
const KEPT: usize = 24 << 20;

/// The rows of one table.
#[derive(Default)]
pub(super) struct Rows {
    /// The rows take the first `len` bytes.
    bytes: Vec<u8>,
    len: usize,
    /// The length of every row, or zero if there are none or they differ.
    width: usize,
    /// Where each row ends, if they differ.
    ends: Vec<u32>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn width(&self) -> Option<usize> {
        (self.width > 0).then_some(self.width)
    }

    pub fn count(&self) -> usize {
        self.len().checked_div(self.width).unwrap_or(self.ends.len())
    }

    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        match self.width {
            0 => {
                &self.bytes
                    [row.checked_sub(1).map_or(0, |row| self.ends[row] as usize)..self.ends[row] as usize]
            }
            width => &self.bytes[row * width..][..width],
        }
    }

    /// Returns the row's copy.
    #[inline(always)]
    fn push(&mut self, row: &[u8]) -> &mut [u8] {
        if row.len() != self.width {
            self.note_length(row.len());
        }
        let place = self.extend(row.len());
        copy(place, row);
        place
    }

    #[inline(always)]
    fn extend(&mut self, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += len;
        if self.len > self.bytes.len() {
            self.grow();
        }
        &mut self.bytes[start..start + len]
    }

    /// Only a little is zeroed at a time, since memory costs nothing until then.
    #[cold]
    fn grow(&mut self) {
        self.bytes.resize(self.len + self.len.min(4096), 0);
    }

    #[inline(always)]
    fn note_length(&mut self, len: usize) {
        if self.ends.is_empty() {
            self.note_other_width(len)
        } else {
            self.ends.push((self.len + len) as u32)
        }
    }

    #[cold]
    fn note_other_width(&mut self, len: usize) {
        if self.len == 0 {
            self.width = len;
            return;
        }
        if let Some(width) = self.width() {
            self.ends.extend((1..=self.count()).map(|row| (row * width) as u32));
            self.width = 0;
        }
        self.ends.push((self.len() + len) as u32);
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    tables: Vec<Rows>,
    /// Tables from this one on are empty.
    used: usize,
    /// The rows' bytes, and an allowance for the padding of each.
    weight: usize,
    failed: bool,
    planner: Planner,
    stripes: stripe::Encoder,
    cells: Vec<u8>,
    directory: Vec<u8>,
    planes: Vec<u8>,
    packed_text: Vec<u8>,
}

impl Writer {
    #[inline(always)]
    pub fn push(&mut self, table: usize, row: &[u8]) {
        if !row.is_empty() {
            self.weight += row.len() + 2;
            self.table(table).push(row);
        }
    }

    /// Whether the batch should be stored before about `len` more bytes are added.
    pub fn is_full(&self, len: usize) -> bool {
        self.weight + len > FULL
    }

    /// Appends the batch to `out`, and starts an empty one. `text` is scratch space.
    ///
    /// Returns false if the batch is beyond what a decoder accepts.
    #[must_use]
    pub fn finish(
        &mut self,
        zstd: &mut Zstd,
        effort: Effort,
        text: &mut Vec<u8>,
        allowance: &mut Allowance,
        out: &mut Vec<u8>,
    ) -> bool {
        text.clear();
        self.directory.clear();
        self.planes.clear();
        let (mut cells, mut next) = (0, 0);
        let mut tables = std::mem::take(&mut self.tables);
        for (table, rows) in tables[..self.used].iter().enumerate().filter(|(_, rows)| rows.len() > 0) {
            let plan = self.planner.plan(rows);
            let text_start = text.len();
            put_number(&mut self.directory, table - next);
            put_number(&mut self.directory, plan.cut.head / LANE);
            put_number(&mut self.directory, plan.cut.foot / LANE);
            if plan.filters.is_empty() {
                text.extend_from_slice(&rows.bytes[..rows.len]);
            } else {
                put_number(&mut self.directory, rows.count());
                self.split(zstd, rows, &plan, text);
            }
            put_number(&mut self.directory, text.len() - text_start);
            cells += rows.count() * plan.cut.width();
            next = table + 1;
        }
        text.extend_from_slice(&self.directory);
        self.packed_text.clear();
        zstd.compress_text(effort, text, &mut self.packed_text);
        for number in [next, cells, text.len(), self.directory.len(), self.packed_text.len()] {
            put_number(out, number);
        }
        out.extend_from_slice(&self.packed_text);
        out.extend_from_slice(&self.planes);

        let mut kept = 0;
        for rows in &mut tables {
            // Which table is large changes from batch to batch, and each would keep its largest size.
            let capacity = rows.bytes.capacity() + rows.ends.capacity() * 4;
            if kept + capacity > KEPT || capacity > 4 * rows.len() + 4096 {
                *rows = Rows::default();
            } else {
                kept += capacity;
                rows.ends.clear();
                (rows.len, rows.width) = (0, 0);
            }
        }
        tables.truncate(self.used);
        (self.tables, self.used, self.weight) = (tables, 0, 0);
        !std::mem::take(&mut self.failed) && next <= MAX_TABLES && allowance.spend(cells + text.len(), next)
    }

    /// Codes the ends of the rows as stripes, and appends their middles to `text`.
    fn split(&mut self, zstd: &mut Zstd, rows: &Rows, plan: &Plan, text: &mut Vec<u8>) {
        let width = plan.cut.width();
        for first in (0..rows.count()).step_by(STRIPE) {
            let count = STRIPE.min(rows.count() - first);
            if rows.width == width || plan.cut.foot == 0 && rows.width.next_multiple_of(LANE) == width {
                let cells = &rows.bytes[first * rows.width..][..count * rows.width];
                self.stripes.encode(zstd, &plan.filters, cells, rows.width, &mut self.planes);
                continue;
            }
            let cells = scratch(&mut self.cells, count * width);
            for (cell, row) in cells.chunks_exact_mut(width).zip((first..).map(|row| rows.get(row))) {
                if row.len() < width {
                    cell.fill(0);
                }
                let (start, end) = plan.cut.middle(row.len());
                copy(&mut cell[..start], &row[..start]);
                if start < row.len() {
                    text.extend_from_slice(&row[start..end]);
                    copy(&mut cell[width - (row.len() - end)..], &row[end..]);
                }
            }
            self.stripes.encode(zstd, &plan.filters, cells, width, &mut self.planes);
        }
    }

    #[inline(always)]
    fn table(&mut self, table: usize) -> &mut Rows {
        if table >= self.used {
            self.open(table);
        }
        &mut self.tables[table]
    }

    #[cold]
    fn open(&mut self, table: usize) {
        self.used = table + 1;
        self.tables.resize_with(self.used.max(self.tables.len()), Rows::default);
    }
}

impl Channel for Writer {
    const ENCODING: bool = true;

    #[inline(always)]
    fn row(&mut self, table: usize, row: &mut [u8]) {
        self.push(table, row);
    }

    fn rows<const N: usize>(&mut self, table: usize, rows: &mut [[u8; N]]) {
        let Some((first, rest)) = rows.split_first_mut() else { return };
        self.row(table, first);
        self.weight += rest.len() * (N + 2);
        let table = self.table(table);
        if table.width == N {
            table.extend(rest.len() * N).copy_from_slice(rest.as_flattened());
        } else {
            rest.iter().for_each(|row| _ = table.push(row));
        }
    }

    #[inline(always)]
    fn predicted(&mut self, table: usize, row: &mut [u8], shift: impl Fn(&mut [u8], i32)) {
        if !row.is_empty() {
            self.weight += row.len() + 2;
            shift(self.table(table).push(row), -1);
        }
    }

    fn fail(&mut self) {
        self.failed = true;
    }
}
