//! Asking the provider.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::os::{self, ECANCELED, EIO};
use crate::protocol::{self, LONGEST_READ, SOCKET_VARIABLE};

/// How often a wait looks whether the query was cancelled.
const POLL: Duration = Duration::from_millis(200);

pub fn is_placeholder(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.mode() & 0o777 == 0o200
}

/// Fills the buffers as far as the file goes, or gives an error number. Gives nothing if it is no placeholder.
pub fn read(file: &File, buffers: &mut [&mut [u8]], offset: u64) -> Option<Result<usize, i32>> {
    let inode = file.metadata().ok().filter(is_placeholder)?.ino();
    let number = |error: io::Error| if error.raw_os_error() == Some(ECANCELED) { ECANCELED } else { EIO };
    Some(ask(inode, buffers, offset).map_err(number))
}

fn ask(inode: u64, buffers: &mut [&mut [u8]], offset: u64) -> io::Result<usize> {
    let wanted = buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>().min(LONGEST_READ);
    let path = std::env::var_os(SOCKET_VARIABLE).ok_or(ErrorKind::NotFound)?;
    let mut socket = patiently(|| UnixStream::connect(&path))?;
    socket.set_read_timeout(Some(POLL))?;
    let request: protocol::Read = [inode, offset, wanted].map(u64::to_ne_bytes);
    socket.write_all(request.as_flattened())?;

    let mut length = [0; 4];
    fill(&mut socket, &mut length)?;
    let length = u32::from_ne_bytes(length) as usize;
    if length as u64 > wanted {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut left = length;
    for buffer in buffers {
        let part = left.min(buffer.len());
        fill(&mut socket, &mut buffer[..part])?;
        left -= part;
    }
    Ok(length)
}

fn fill(socket: &mut UnixStream, mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        match patiently(|| socket.read(buffer))? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            length => buffer = &mut buffer[length..],
        }
    }
    Ok(())
}

/// PostgreSQL would repeat an interrupted read without looking at the signal, so a cancel must be another error.
fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match attempt() {
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {
                if os::is_cancelled() {
                    return Err(io::Error::from_raw_os_error(ECANCELED));
                }
            }
            outcome => return outcome,
        }
    }
}
