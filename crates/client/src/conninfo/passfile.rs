//! The password file (`.pgpass`).

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The password on the first line that matches host, port, database and user. The error says why there is none.
pub(super) fn lookup(path: &Path, wanted: [&str; 4]) -> Result<String, String> {
    let unreadable = |error| format!("Could not read {}: {error}.", path.display());
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(format!("{} is ignored because it is not a plain file.", path.display()));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(format!(
            "{} is ignored because others have access to it; its mode must be 0600.",
            path.display()
        ));
    }
    let text = fs::read(path).map_err(unreadable)?;
    String::from_utf8_lossy(&text)
        .lines()
        .filter(|line| !line.starts_with('#'))
        .find_map(|line| password_on(line, wanted))
        .filter(|password| !password.is_empty())
        .ok_or_else(|| format!("{} has no line for {}.", path.display(), wanted.join(":")))
}

fn password_on(mut line: &str, wanted: [&str; 4]) -> Option<String> {
    for wanted in wanted {
        line = match (line.strip_prefix("*:"), take_field(line)) {
            (Some(rest), _) => rest,
            (None, (field, rest)) if field == wanted => rest?,
            _ => return None,
        };
    }
    Some(take_field(line).0)
}

/// The first field without its escapes, and what follows its colon.
fn take_field(line: &str) -> (String, Option<&str>) {
    let mut field = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => return (field, Some(chars.as_str())),
            '\\' => field.push(chars.next().unwrap_or('\\')),
            c => field.push(c),
        }
    }
    (field, None)
}
