//! The format of `wal pack`: a file in the repository's envelope, without a repository.
//!
//! It is a row of objects of one frame each. Their names count them, and the last one says that it is, so a file that
//! is cut short or reordered is noticed.

use std::io::{self, BufRead, Read, Write};

use pgreel_base::Error;

use crate::Compression;
use crate::frame::{self, Framer};
use crate::object::{self, Head};
use crate::seal::Secrets;

const LAST: &[u8] = b"last";

pub fn pack(input: &mut impl BufRead, output: &mut dyn Write, compression: Compression) -> io::Result<()> {
    let (secrets, mut framer, mut content) = (Secrets::new(None), Framer::default(), Vec::new());
    for index in 0u64.. {
        content.clear();
        input.take(frame::MAX_LEN as u64).read_to_end(&mut content)?;
        let frame =
            framer.encode(&secrets, compression.codec(pgreel_codec::Codec::WalLz4), &content, "the file");
        let is_last = input.fill_buf()?.is_empty();
        output.write_all(&object::assemble(
            &secrets,
            &format!("frame {index}"),
            if is_last { LAST } else { b"" },
            &[frame],
        ))?;
        if is_last {
            break;
        }
    }
    Ok(())
}

pub fn unpack(input: &mut impl BufRead, output: &mut dyn Write) -> io::Result<()> {
    let (secrets, mut framer, mut content) = (Secrets::new(None), Framer::default(), Vec::new());
    let invalid = |error: Error| match error.lost_object() {
        Some((key, reason)) => {
            io::Error::other(format!("it is damaged, or not from `pgreel wal pack`; {key}: {reason}"))
        }
        None => io::Error::other(error),
    };
    for index in 0u64.. {
        let (key, mut bytes) = (format!("frame {index}"), Vec::new());
        let mut read_to =
            |len: u64, bytes: &mut Vec<u8>| input.take(len - bytes.len() as u64).read_to_end(bytes);
        read_to(object::PREFIX_LEN as u64, &mut bytes)?;
        read_to(object::head_len(&key, &bytes).map_err(invalid)? as u64, &mut bytes)?;
        let head = Head::parse(&secrets, &key, &bytes).map_err(invalid)?;
        if head.frames.len() != 1 || head.object_len() > 2 * frame::MAX_LEN as u64 {
            return Err(invalid(Error::damaged(&key, "it has an impossible size")));
        }
        read_to(head.object_len(), &mut bytes)?;
        head.decode(&secrets, &mut framer, 0, (0, &bytes), &mut content).map_err(invalid)?;
        output.write_all(&content)?;
        if head.meta == LAST {
            break;
        }
    }
    if input.fill_buf()?.is_empty() {
        Ok(())
    } else {
        Err(io::Error::other("it has other bytes after its end"))
    }
}
