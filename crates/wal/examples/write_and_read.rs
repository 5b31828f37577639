//! Writes a segment into a directory, and reads it back. `pg_waldump` of PostgreSQL 18 reads it too.
//!
//! ```text
//! cargo run -p pgreel-wal --example write_and_read -- DIR
//! ```

use std::fs::{self, File};
use std::path::PathBuf;

use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Identity, NewBlock, NewRecord, Signedness, Writer};
use pgreel_wal::{Major, PAGE_SIZE, Reader, RelFile, Rmgr, Segment, Xid};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: write_and_read DIR")?);
    let identity = Identity::new(Major::V18, 42);
    let segment = Segment { timeline: identity.timeline, number: 1 };
    let path = dir.join(segment.name(identity.segment_size).to_string());

    let mut writer =
        Writer::new(File::create_new(&path)?, identity, segment.number).with_pglz(Signedness::NATIVE);
    let rel = RelFile { tablespace: 1663, database: 5, number: 16384 };
    let page = [b'x'; PAGE_SIZE];
    let blocks = [NewBlock::new(0, rel, 7).image(&page, 100..4000)];
    writer.append(&NewRecord::new(Rmgr::XLOG, xlog::IMAGE).xid(Xid(750)).blocks(&blocks))?;
    writer.append(&NewRecord::new(Rmgr::XLOG, xlog::NOOP).main_data(&[0; 3 * PAGE_SIZE]))?;
    writer.switch()?;
    writer.finish()?;
    println!("wrote {}", path.display());

    let (bytes, mut reader) = (fs::read(&path)?, Reader::new());
    let mut records = reader.feed(&bytes);
    while let Some(record) = records.next_record()? {
        println!(
            "{} {} kind {:#04x}, {} bytes",
            record.lsn(),
            record.rmgr(),
            record.kind(),
            record.bytes().len()
        );
        for block in record.blocks() {
            let image = block.image.map_or(0, |image| image.bytes.len());
            println!("  block {} of {}, with an image of {image} bytes", block.number, block.rel);
        }
    }
    Ok(())
}
