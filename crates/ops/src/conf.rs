//! The lines and values of PostgreSQL's settings files, as bytes, since they need not be UTF-8.

pub(crate) const MAIN: &str = "postgresql.conf";
pub(crate) const AUTO: &str = "postgresql.auto.conf";
pub(crate) const INCLUDES: [&str; 3] = ["include", "include_if_exists", "include_dir"];
/// As deep as PostgreSQL lets includes go.
pub(crate) const MAX_DEPTH: usize = 10;
/// Goes before a line that a copy must not have.
pub(crate) const TURNED_OFF: &[u8] = b"# Turned off by pgreel restore: ";

pub(crate) fn lines(content: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    content.split_inclusive(|&byte| byte == b'\n')
}

/// The name, in lower case, and the value that a line sets.
pub(crate) fn parse_line(line: &[u8]) -> Option<(String, Vec<u8>)> {
    let line = line.trim_ascii_start();
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte) || !byte.is_ascii();
    let (name, rest) = line.split_at(line.iter().position(|byte| !in_name(byte)).filter(|&len| len > 0)?);
    let rest = rest.trim_ascii_start();
    let rest = rest.strip_prefix(b"=").unwrap_or(rest).trim_ascii_start();
    let value = match rest.strip_prefix(b"'") {
        Some(quoted) => unquote(quoted)?,
        None => rest.split(|&byte| byte.is_ascii_whitespace() || byte == b'#').next()?.to_vec(),
    };
    Some((String::from_utf8_lossy(name).to_ascii_lowercase(), value))
}

/// The text up to the closing quote.
fn unquote(quoted: &[u8]) -> Option<Vec<u8>> {
    let (mut value, mut bytes) = (Vec::new(), quoted.iter().copied().peekable());
    loop {
        let byte = match bytes.next()? {
            b'\'' if bytes.next_if_eq(&b'\'').is_none() => return Some(value),
            b'\\' => match bytes.next()? {
                b'b' => 0x08,
                b'f' => 0x0C,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                first @ b'0'..=b'7' => {
                    let more = std::iter::from_fn(|| bytes.next_if(|digit| matches!(digit, b'0'..=b'7')));
                    more.take(2).fold(first - b'0', |sum, digit| (sum << 3) | (digit - b'0'))
                }
                other => other,
            },
            other => other,
        };
        value.push(byte);
    }
}

/// A line that gives a setting exactly this value.
pub(crate) fn line(name: &str, value: &[u8]) -> Vec<u8> {
    let mut line = format!("{name} = '").into_bytes();
    for &byte in value {
        match byte {
            b'\'' | b'\\' => line.extend([byte, byte]),
            0..0x20 => line.extend(format!("\\{byte:03o}").bytes()),
            _ => line.push(byte),
        }
    }
    line.extend(b"'\n");
    line
}

/// The value that one file, without its includes, gives a setting.
pub(crate) fn value_in(content: &[u8], wanted: &str) -> Option<Vec<u8>> {
    lines(content).rev().filter_map(parse_line).find(|(name, _)| name == wanted).map(|(_, value)| value)
}

/// A boolean may be cut short, as long as it stays unique.
pub(crate) fn boolean(value: &[u8]) -> Option<bool> {
    let value = value.to_ascii_lowercase();
    let begins = |words: [&str; 4]| words.iter().any(|word| word.as_bytes().starts_with(&value));
    match (begins(["true", "yes", "on", "1"]), begins(["false", "no", "off", "0"])) {
        (true, false) => Some(true),
        (false, true) => Some(false),
        _ => None,
    }
}

/// An integer without a unit may be hexadecimal, octal, or a fraction that is rounded.
pub(crate) fn integer(value: &[u8]) -> Option<u32> {
    let text = str::from_utf8(value.trim_ascii()).ok()?.to_ascii_lowercase();
    let digits = text.strip_prefix('+').unwrap_or(&text);
    if let Some(hex) = digits.strip_prefix("0x") {
        return u32::from_str_radix(hex, 16).ok();
    }
    if digits.contains(['.', 'e']) {
        let rounded = digits.parse::<f64>().ok()?.round_ties_even();
        return (0.0..=f64::from(u32::MAX)).contains(&rounded).then_some(rounded as u32);
    }
    u32::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok()
}

/// An amount of memory. A number without a unit counts blocks of `block` bytes.
pub(crate) fn bytes(value: &[u8], block: u64) -> Option<u64> {
    let text = str::from_utf8(value.trim_ascii()).ok()?;
    let units = [("kB", 1u64 << 10), ("MB", 1 << 20), ("GB", 1 << 30), ("TB", 1 << 40), ("B", 1)];
    match units.into_iter().find_map(|(unit, size)| Some((text.strip_suffix(unit)?, size))) {
        Some((number, size)) => Some((number.trim().parse::<f64>().ok()? * size as f64) as u64),
        None => integer(value).map(|blocks| u64::from(blocks) * block),
    }
}

/// The items of a list of paths, each as it is written. An item in double quotes may hold commas.
pub(crate) fn items(value: &[u8]) -> Vec<&[u8]> {
    let mut is_quoted = false;
    let ends_item = |&byte: &u8| {
        is_quoted ^= byte == b'"';
        byte == b',' && !is_quoted
    };
    value.split(ends_item).map(<[u8]>::trim_ascii).filter(|item| !item.is_empty()).collect()
}

/// One of [`items`], without its quotes.
pub(crate) fn item_text(item: &[u8]) -> &[u8] {
    item.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\"")).unwrap_or(item)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_postgres_reads_them() {
        let parsed = |line: &str| {
            parse_line(line.as_bytes())
                .map(|(name, value)| format!("{name}={}", String::from_utf8(value).unwrap()))
        };
        assert_eq!(parsed("  Port 5433# note\r\n").unwrap(), "port=5433");
        assert_eq!(parsed(r"pgreel.repo='it''s \\ #1' # note").unwrap(), r"pgreel.repo=it's \ #1");
        assert_eq!(parsed(r"a = '\157ff\t\0611'").unwrap(), "a=off\t11");
        assert_eq!(parsed("#port = 1"), None);
    }

    #[test]
    fn a_value_cannot_end_its_line() {
        assert_eq!(line("a", b"x'\nb = '\\"), b"a = 'x''\\012b = ''\\\\'\n");
        let every_byte: Vec<u8> = (1..=255).collect();
        assert_eq!(parse_line(&line("a", &every_byte)).unwrap().1, every_byte);
    }

    #[test]
    fn every_spelling_of_a_value_is_understood() {
        let read = |words: &str| words.split(' ').map(|word| boolean(word.as_bytes())).collect::<Vec<_>>();
        assert_eq!(read("t TRU true y Yes ON 1"), [Some(true); 7]);
        assert_eq!(read("f FAL false n No of OFF 0"), [Some(false); 8]);
        assert_eq!(read("o  onn 2"), [None; 4]);
        for text in ["200", " +200 ", "0xC8", "0Xc8", "0310", "2e2", "199.5", "200.5", "0200.0"] {
            assert_eq!(integer(text.as_bytes()), Some(200), "{text}");
        }
        for text in ["1536MB", " 1.5 GB", "196608", "1572864kB"] {
            assert_eq!(bytes(text.as_bytes(), 8192), Some(1536 << 20), "{text}");
        }
        assert_eq!(items(br#" a, "$libdir/b,c" ,"#), [&b"a"[..], br#""$libdir/b,c""#]);
    }
}
