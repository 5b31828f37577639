//! Tells how PostgreSQL would compress a file stored as one value, and reads back the start of it.
//!
//! ```text
//! cargo run -p pgreel-pglz --example toast -- Cargo.lock
//! ```

use pgreel_pglz::{Compressor, Signedness, Strategy, decompress_prefix, max_prefix_input};

const PREVIEW: usize = 60;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let value = std::fs::read(std::env::args_os().nth(1).ok_or("usage: toast FILE")?)?;
    let mut packed = vec![0; value.len()];
    let Some(len) = Compressor::new(Strategy::Default, Signedness::NATIVE).compress(&value, &mut packed)
    else {
        println!("PostgreSQL would leave these {} bytes uncompressed", value.len());
        return Ok(());
    };
    println!("{} bytes compress to {len}", value.len());

    let needed = max_prefix_input(PREVIEW).min(len);
    let mut preview = [0; PREVIEW];
    let produced = decompress_prefix(&packed[..needed], &mut preview)?;
    println!("the first {needed} of those give {:?}", String::from_utf8_lossy(&preview[..produced]));
    Ok(())
}
