//! A job's failure as fields.

use pgreel_base::{Error, ErrorKind};

/// The kind, detail and hint are those of the cause. The message also says what was being done.
pub fn describe(error: &anyhow::Error) -> Error {
    let (mut messages, mut cause) = (Vec::new(), None);
    for link in error.chain() {
        // An `io::Error` that wraps one of ours does not give it as its source.
        let wrapped = link.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
        let link = wrapped.map_or(link, |inner| inner);
        cause = link.downcast_ref().cloned().or_else(|| link.downcast_ref().map(of_server));
        if cause.is_some() {
            break;
        }
        messages.push(link.to_string());
    }
    match cause {
        Some(cause) => messages.iter().rfold(cause, Error::while_doing),
        None => Error::new(ErrorKind::Failed, messages.join(": ")),
    }
}

fn of_server(error: &pgreel_client::Error) -> Error {
    let kind = match error.kind() {
        pgreel_client::ErrorKind::Unavailable => ErrorKind::Unavailable,
        pgreel_client::ErrorKind::Settings | pgreel_client::ErrorKind::Rejected => ErrorKind::Refused,
        pgreel_client::ErrorKind::Server | pgreel_client::ErrorKind::Protocol => ErrorKind::Failed,
    };
    let described = error.details().iter().fold(Error::new(kind, error.message()), Error::with_detail);
    error.hint().into_iter().fold(described, Error::with_hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_keeps_its_fields_under_any_context() {
        let cause = || Error::missing("packs/1").with_detail("More.");
        for error in [anyhow::Error::new(cause()), std::io::Error::other(cause()).into()] {
            let described = describe(&error.context("cannot read").context("cannot restore"));
            assert_eq!(
                described.message(),
                "cannot restore: cannot read: packs/1 is missing from the repository"
            );
            assert_eq!(
                (described.kind(), described.detail(), described.hint()),
                (ErrorKind::Missing, Some("More."), cause().hint())
            );
        }
    }
}
