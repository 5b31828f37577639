use std::io::{self, BufWriter, Write};

use anyhow::Result;
use pgreel_ops::inspect::{Filter, Line, dump};
use pgreel_wal::{Fork, RelFile, Rmgr, Xid};

use super::Scope;
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Only records of this resource manager, such as Heap; may be repeated
    #[arg(long, short, value_name = "NAME", value_parser = rmgr)]
    rmgr: Vec<Rmgr>,
    /// Only records of this transaction
    #[arg(long, short)]
    xid: Option<u64>,
    /// Only records about this relation
    #[arg(long, short = 'R', value_name = "TABLESPACE/DATABASE/FILE", value_parser = relation)]
    relation: Option<RelFile>,
    /// Only records about this block of the relation
    #[arg(long, short = 'B', value_name = "N", requires = "relation")]
    block: Option<u32>,
    /// Only records about this fork: main, fsm, vm or init
    #[arg(long, short = 'F', value_parser = |name: &str| Fork::ALL.into_iter().find(|fork| fork.name() == name).ok_or("expected main, fsm, vm or init"))]
    fork: Option<Fork>,
    /// Only records with a page image
    #[arg(long, short = 'w')]
    fullpage: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
}

fn rmgr(name: &str) -> Result<Rmgr, String> {
    let all = || (0..=u8::MAX).map(Rmgr);
    let found = all().find(|rmgr| rmgr.to_string().eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        format!(
            "expected one of {}, or customNNN",
            all().filter_map(Rmgr::name).collect::<Vec<_>>().join(", ")
        )
    })
}

fn relation(text: &str) -> Result<RelFile, &'static str> {
    match text.split('/').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
        Ok(&[tablespace, database, number]) => Ok(RelFile { tablespace, database, number }),
        _ => Err("expected three numbers, as in 1663/5/16384"),
    }
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let source = args.scope.open(settings)?;
    let xid = args.xid.map(|xid| Xid(xid as u32));
    let filter = Filter {
        rmgrs: args.rmgr,
        xid,
        relation: args.relation,
        block: args.block,
        fork: args.fork,
        with_image: args.fullpage,
    };
    let (mut out, mut left) =
        (BufWriter::with_capacity(1 << 16, io::stdout().lock()), args.limit.unwrap_or(u64::MAX));
    let dumped = dump(&source, &filter, |line| {
        if settings.json() {
            writeln!(out, "{}", serde_json::to_string(&line)?)
        } else {
            write_line(&mut out, &line)
        }?;
        left -= 1;
        Ok(left > 0)
    });
    match dumped.and_then(|()| Ok(out.flush()?)) {
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        other => other,
    }
}

fn write_line(out: &mut impl Write, line: &Line) -> io::Result<()> {
    let Line { lsn, xid, rmgr, kind, bytes, detail, .. } = line;
    write!(
        out,
        "{lsn}  xid {xid}  {rmgr}/{kind}  {bytes} B{}{detail}",
        if detail.is_empty() { "" } else { "  " }
    )?;
    for block in &line.blocks {
        write!(out, "  #{} {} {} block {}", block.id, block.relation, block.fork, block.block)?;
        block.image_bytes.map_or(Ok(()), |bytes| write!(out, " (image, {bytes} B)"))?;
    }
    writeln!(out)
}
