//! Answers the shim. A read that cannot be answered in full gets nothing, which the server reports as an I/O error.

#[path = "../../../shim/src/protocol.rs"]
mod protocol;

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use pgreel_base::lock;
use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::Page;
use pgreel_snapshot::{AsOf, CachedFiles, ForkNumber};
use rustix::io::Errno;
use rustix::net::Shutdown;

use super::skeleton::Source;

/// So many reads are answered at a time. Most of them wait for the store.
const THREADS: usize = 16;
/// A damaged pack fails thousands of reads in the same way.
const MOST_REPORTS: usize = 100;

pub(super) struct Pages {
    pub as_of: AsOf,
    pub files: Arc<CachedFiles>,
    /// By inode.
    pub placeholders: HashMap<u64, Source>,
    /// These are served in the place of the true ones.
    pub replaced: HashMap<(ForkNumber, u32), Box<Page>>,
}

/// Its threads end once it is dropped and they have finished the read at hand.
pub(super) struct Provider {
    listener: Arc<UnixListener>,
    socket: PathBuf,
}

impl Provider {
    /// Listens in a directory that only this user can enter.
    pub fn start(pages: Pages, directory: &Path) -> Result<Provider> {
        let socket = directory.join(protocol::SOCKET_NAME);
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let (listener, shared) = (Arc::new(listener), Arc::new((pages, Mutex::default())));
        for _ in 0..THREADS {
            let (listener, shared) = (listener.clone(), shared.clone());
            std::thread::Builder::new().spawn(move || serve(&listener, &shared.0, &shared.1))?;
        }
        Ok(Provider { listener, socket })
    }

    /// Tells a server's shim where to ask.
    pub fn introduce_to(&self, server: &mut Command) {
        server.env(protocol::SOCKET_VARIABLE, &self.socket);
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&*self.listener, Shutdown::Both);
    }
}

fn serve(listener: &UnixListener, pages: &Pages, reported: &Mutex<HashSet<String>>) {
    let mut buffer = Vec::new();
    loop {
        let mut client = match listener.accept() {
            Ok((client, _)) => client,
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => return,
            // Descriptors are short for the moment.
            Err(_) => {
                std::thread::sleep(std::time::Duration::from_millis(10));
                continue;
            }
        };
        // This comes before the hang-up, so that the cause is shown before the server's error.
        if let Err(error) = answer(&mut client, pages, &mut buffer) {
            let (text, mut reported) = (crate::describe(&error).to_string(), lock(reported));
            if reported.len() < MOST_REPORTS && reported.insert(text.clone()) {
                tracing::warn!("a page cannot be read: {text}");
                let _reported = crate::damage::noting::<()>(pages.files.backup.pages.cluster(), Err(error));
            }
        }
    }
}

/// A client that hangs up had its query cancelled, which is no failure.
fn answer(client: &mut UnixStream, pages: &Pages, buffer: &mut Vec<Page>) -> Result<()> {
    let mut request = protocol::Read::default();
    if client.read_exact(request.as_flattened_mut()).is_ok() {
        let [inode, offset, length] = request.map(u64::from_ne_bytes);
        let bytes = pages.read(inode, offset, length.min(protocol::LONGEST_READ) as usize, buffer)?;
        let _ = client.write_all(&(bytes.len() as u32).to_ne_bytes()).and_then(|()| client.write_all(bytes));
    }
    Ok(())
}

impl Pages {
    /// As `pread` would.
    fn read<'a>(
        &self,
        inode: u64,
        offset: u64,
        length: usize,
        buffer: &'a mut Vec<Page>,
    ) -> Result<&'a [u8]> {
        const PAGE: u64 = PAGE_SIZE as u64;
        match *self.placeholders.get(&inode).context("the server asks for a file that is not known")? {
            Source::Stored(entry) => {
                buffer.resize(length.div_ceil(PAGE_SIZE), [0; PAGE_SIZE]);
                let length = self.files.read(entry, offset, &mut buffer.as_flattened_mut()[..length])?;
                Ok(&buffer.as_flattened()[..length])
            }
            Source::Relation { fork, first, pages } => {
                ensure!(offset.is_multiple_of(PAGE), "the server asks for a part of a page");
                let length = (u64::from(pages) * PAGE).saturating_sub(offset).min(length as u64) as usize;
                buffer.resize(length.div_ceil(PAGE_SIZE), [0; PAGE_SIZE]);
                if length > 0 {
                    let first = first + (offset / PAGE) as u32;
                    self.as_of.read(fork, first, buffer)?;
                    for (block, page) in (first..).zip(buffer.iter_mut()) {
                        if let Some(other) = self.replaced.get(&(fork, block)) {
                            *page = **other;
                        }
                    }
                }
                Ok(&buffer.as_flattened()[..length])
            }
        }
    }
}
