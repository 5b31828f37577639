//! Local files.

use std::io::{self, ErrorKind};
use std::path::Path;

/// Turns "no such file" into `None`.
pub fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Makes the names in a folder durable. Like PostgreSQL, it accepts a file system that has no way to, such as CIFS.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match std::fs::File::open(path)?.sync_all() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        other => other,
    }
}

/// A text file as an editor may have saved it: UTF-8, or whatever its byte-order mark says.
pub fn read_text(path: &Path) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(&std::fs::read(path)?) {
        (text, _, false) => Ok(text.into_owned()),
        (.., true) => Err(io::Error::new(ErrorKind::InvalidData, "it is not UTF-8")),
    }
}
