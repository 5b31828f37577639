//! TCP and Unix sockets with deadlines.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self as unix, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};

use crate::conninfo::TcpSettings;

/// How long a read may wait for its first byte.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wait {
    Forever,
    /// Until then, or until a signal is handled, so that the caller can react to it.
    Until(Instant),
    No,
}

pub(crate) struct Socket(OwnedFd);

impl Socket {
    pub fn tcp(address: SocketAddr, settings: &TcpSettings, timeout: Option<Duration>) -> io::Result<Self> {
        let stream = match timeout {
            Some(timeout) => TcpStream::connect_timeout(&address, timeout)?,
            None => TcpStream::connect(address)?,
        };
        stream.set_nodelay(true)?;
        if settings.keepalives {
            sockopt::set_socket_keepalive(&stream, true)?;
            settings.keepalive_idle.map_or(Ok(()), |idle| sockopt::set_tcp_keepidle(&stream, idle))?;
            settings
                .keepalive_interval
                .map_or(Ok(()), |interval| sockopt::set_tcp_keepintvl(&stream, interval))?;
            settings.keepalive_count.map_or(Ok(()), |count| sockopt::set_tcp_keepcnt(&stream, count))?;
        }
        settings.user_timeout_ms.map_or(Ok(()), |timeout| sockopt::set_tcp_user_timeout(&stream, timeout))?;
        Ok(Self(stream.into()))
    }

    /// A path that starts with `@` is in the abstract namespace.
    pub fn unix(path: &Path) -> io::Result<Self> {
        let address = match path.as_os_str().as_bytes().strip_prefix(b"@") {
            Some(name) => unix::SocketAddr::from_abstract_name(name)?,
            None => unix::SocketAddr::from_pathname(path)?,
        };
        Ok(Self(UnixStream::connect_addr(&address)?.into()))
    }

    /// The user who runs the other end of a Unix socket.
    pub fn peer_uid(&self) -> io::Result<u32> {
        Ok(sockopt::socket_peercred(&self.0)?.uid.as_raw())
    }

    /// Reads into a non-empty buffer. Zero means that nothing came in time; the end of the stream is an error.
    pub fn read(&self, buffer: &mut [u8], wait: Wait) -> io::Result<usize> {
        let flags = match wait {
            Wait::Forever => RecvFlags::empty(),
            Wait::Until(deadline) if !self.readable_by(deadline)? => return Ok(0),
            Wait::Until(_) | Wait::No => RecvFlags::DONTWAIT,
        };
        loop {
            return match recv(&self.0, &mut *buffer, flags) {
                Ok((0, _)) => Err(closed()),
                Ok((count, _)) => Ok(count),
                Err(Errno::AGAIN) => Ok(0),
                Err(Errno::INTR) => continue,
                Err(errno) => Err(errno.into()),
            };
        }
    }

    /// Reads at least one byte, or fails at the deadline.
    pub fn read_by(&self, buffer: &mut [u8], deadline: Option<Instant>) -> io::Result<usize> {
        persist(deadline, |wait| self.read(buffer, wait))
    }

    fn readable_by(&self, deadline: Instant) -> io::Result<bool> {
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref()) {
            Ok(ready) => Ok(ready > 0),
            Err(Errno::INTR) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Repeats `read` until it yields a byte, or fails at the deadline.
pub(crate) fn persist(
    deadline: Option<Instant>,
    mut read: impl FnMut(Wait) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match read(deadline.map_or(Wait::Forever, Wait::Until))? {
            0 if deadline.is_some_and(|deadline| Instant::now() >= deadline) => {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "it did not answer within connect_timeout",
                ));
            }
            0 => {}
            count => return Ok(count),
        }
    }
}

pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it was closed unexpectedly")
}

impl io::Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
