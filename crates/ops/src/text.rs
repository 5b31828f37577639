//! Values as other programs must be given them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// One word for `sh`.
pub(crate) fn shell_word(word: &OsStr) -> Vec<u8> {
    let bytes = word.as_bytes();
    if !bytes.is_empty()
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-:=+,@".contains(byte))
    {
        return bytes.to_vec();
    }
    let inner = bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..]);
    [b"'", inner.as_slice(), b"'"].concat()
}

/// Text as one word for `sh`, in a command that is printed for a person to run.
pub fn shell_text(text: &str) -> String {
    String::from_utf8_lossy(&shell_word(text.as_ref())).into_owned()
}

/// The beginning of a command for `restore_command` or `archive_command`, in which `%` would be a placeholder.
pub(crate) fn server_command(words: &[impl AsRef<OsStr>]) -> Vec<u8> {
    let command = words.iter().map(|word| shell_word(word.as_ref())).collect::<Vec<_>>().join(&b' ');
    command.split(|&byte| byte == b'%').collect::<Vec<_>>().join(&b"%%"[..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_stay_text_in_a_server_command() {
        let command = server_command(&["/bin/pgreel", "--repo", "/a b/it's 100%p $(x)", ""]);
        assert_eq!(String::from_utf8(command).unwrap(), r"/bin/pgreel --repo '/a b/it'\''s 100%%p $(x)' ''");
    }
}
