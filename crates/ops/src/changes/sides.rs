//! The database just before a commit and just after it. The two have the same pages, and differ in what is visible.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::Range;

use anyhow::{Context, Result};
use rangemap::RangeSet;

use crate::verbatim::{Charset, Session};

/// So many blocks are compared at a time.
const BATCH: u32 = 256;

/// A block and an item.
pub(super) type Tid = (u32, u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Before,
    After,
}

pub(super) struct Sides {
    before: Session,
    after: Session,
}

impl Sides {
    pub fn new(before: Session, after: Session) -> Sides {
        Sides { before, after }
    }

    pub fn charset(&self) -> &Charset {
        &self.after.charset
    }

    pub fn on(&mut self, side: Side) -> &mut Session {
        match side {
            Side::Before => &mut self.before,
            Side::After => &mut self.after,
        }
    }

    /// Shows `visit` the versions on these blocks of a relation that only one side sees, as a line of the `values`
    /// that are selected. The relation goes by the name `t`.
    pub fn subtract(
        &mut self,
        relation: &str,
        blocks: &RangeSet<u32>,
        values: &[String],
        mut visit: impl FnMut(Side, Tid, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let values: String = values.iter().map(|value| format!(", {value}")).collect();
        for batch in batches(blocks) {
            let (old, new) =
                (visible(&mut self.before, relation, &batch)?, visible(&mut self.after, relation, &batch)?);
            for (side, only_here) in [(Side::Before, &old - &new), (Side::After, &new - &old)] {
                if only_here.is_empty() {
                    continue;
                }
                let tids: Vec<String> =
                    only_here.iter().map(|(block, item)| format!("\"({block},{item})\"")).collect();
                let sql = format!(
                    "set local enable_seqscan = off; \
                     copy (select t.ctid{values} from only {relation} t where t.ctid = any('{{{}}}')) to stdout",
                    tids.join(",")
                );
                self.on(side).lines(&sql, |line| {
                    let (tid, rest) = split_tid(line)?;
                    visit(side, tid, rest)
                })?;
            }
        }
        Ok(())
    }
}

/// The blocks in groups of at most [`BATCH`].
fn batches(blocks: &RangeSet<u32>) -> impl Iterator<Item = Vec<Range<u32>>> {
    let mut all = blocks.iter().flat_map(Range::clone).peekable();
    std::iter::from_fn(move || {
        all.peek()?;
        let batch: RangeSet<u32> = all.by_ref().take(BATCH as usize).map(|block| block..block + 1).collect();
        Some(batch.into_iter().collect())
    })
}

fn visible(session: &mut Session, relation: &str, blocks: &[Range<u32>]) -> Result<BTreeSet<Tid>> {
    let (mut sql, mut tids) = (String::from("set local enable_seqscan = off;"), BTreeSet::new());
    for Range { start, end } in blocks {
        write!(
            sql,
            "copy (select ctid from only {relation} where ctid >= '({start},0)' and ctid < '({end},0)') to stdout;"
        )?;
    }
    session.lines(&sql, |line| {
        tids.insert(split_tid(line)?.0);
        Ok(())
    })?;
    Ok(tids)
}

/// Takes the first column off a line.
fn split_tid(line: &[u8]) -> Result<(Tid, &[u8])> {
    let mut halves = line.splitn(2, |&byte| byte == b'\t');
    let parse = |column: &[u8]| {
        let (block, item) = str::from_utf8(column).ok()?.trim_matches(['(', ')']).split_once(',')?;
        Some((block.parse().ok()?, item.parse().ok()?))
    };
    let tid = halves.next().and_then(parse).context("the server sent a row without its position")?;
    Ok((tid, halves.next().unwrap_or_default()))
}
