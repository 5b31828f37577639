//! What the shim and the provider say to each other. Both compile this file.
//!
//! Each read is one connection. The shim sends a [`Read`], and the provider answers with the number of bytes that
//! follow, as four bytes. If it cannot give them all, it closes the connection instead.

/// The variable that names the provider's socket.
pub const SOCKET_VARIABLE: &str = "PAGE_PROVIDER_SOCKET";

/// The socket lies beside the server's own.
#[allow(dead_code, reason = "the shim is told the whole path")]
pub const SOCKET_NAME: &str = "pages";

/// No read asks for more. PostgreSQL repeats a read that comes back short.
pub const LONGEST_READ: u64 = 1 << 20;

/// The inode of a placeholder, an offset in it, and a length. Both ends are on one host.
pub type Read = [[u8; 8]; 3];
