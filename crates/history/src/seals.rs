//! What a timeline's history file says of seals. Its lines are passed on to every later timeline, and no setting undoes
//! them.

use pgreel_wal::Lsn;

const SEALED: &str = "sealed by pgreel";
const PARTIAL: &str = "sealed by pgreel without some databases";

/// The text with which a seal's line ends.
pub fn reason(lacks_databases: bool, rest: &str) -> String {
    format!("{} {rest}", if lacks_databases { PARTIAL } else { SEALED })
}

/// Each fork with the reason for it.
fn forks(history_file: &[u8]) -> impl Iterator<Item = (Lsn, &[u8])> {
    history_file.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.splitn(3, |&byte| byte == b'\t').skip(1);
        Some((str::from_utf8(fields.next()?).ok()?.parse().ok()?, fields.next()?))
    })
}

/// Whether a seal began the timeline that forks here. Its server may have started much later.
pub fn is_sealed_at(history_file: &[u8], fork: Lsn) -> bool {
    forks(history_file).any(|(at, reason)| at == fork && reason.starts_with(SEALED.as_bytes()))
}

/// Whether the timeline comes from a restore of some databases only. Its WAL drops the others.
pub fn lacks_databases(history_file: &[u8]) -> bool {
    forks(history_file).any(|(_, reason)| reason.starts_with(PARTIAL.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restore_point_cannot_pass_for_a_seal() {
        let file = format!("1\t0/10\tat restore point \"{PARTIAL}\"\n2\t0/20\t{}\n", reason(false, "at 9"));
        assert_eq!([0x10, 0x20].map(|fork| is_sealed_at(file.as_bytes(), Lsn(fork))), [false, true]);
        assert!(!lacks_databases(file.as_bytes()));
        assert!(lacks_databases(format!("1\t0/10\t{}\n2\t0/20\tlater\n", reason(true, "at 9")).as_bytes()));
    }
}
