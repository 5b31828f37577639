//! Instants. Whatever could mean two of them is refused.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Span, Timestamp, ZonedDateTime};

/// Abbreviations that have one common meaning, with their offset in hours.
const ABBREVIATIONS: [(&str, i8); 20] = [
    ("Z", 0),
    ("UTC", 0),
    ("GMT", 0),
    ("WET", 0),
    ("WEST", 1),
    ("CET", 1),
    ("CEST", 2),
    ("EET", 2),
    ("EEST", 3),
    ("MSK", 3),
    ("JST", 9),
    ("KST", 9),
    ("AEST", 10),
    ("AEDT", 11),
    ("EST", -5),
    ("EDT", -4),
    ("MST", -7),
    ("MDT", -6),
    ("PST", -8),
    ("PDT", -7),
];

const EXPECTED: &str = "expected a time such as \"2026-03-14 09:30:00+01\", \"2026-03-14T08:30Z\", \
                        \"2026-03-14 09:30 Europe/Berlin\", \"yesterday 17:00\" or \"10 minutes ago\"";

/// Reads a time, to PostgreSQL's precision. One without a zone is in this host's.
pub fn time(text: &str) -> Result<Timestamp, String> {
    let instant = resolve(text.trim(), &ZonedDateTime::now())?;
    Timestamp::from_microsecond(instant.as_microsecond()).map_err(|error| error.to_string())
}

fn resolve(text: &str, now: &ZonedDateTime) -> Result<Timestamp, String> {
    if text.eq_ignore_ascii_case("now") {
        return Ok(now.timestamp());
    }
    if text.to_lowercase().ends_with(" ago") {
        let span: Span = text.to_lowercase().parse().map_err(|_| EXPECTED)?;
        return now.checked_add(span).map(|then| then.timestamp()).map_err(|error| error.to_string());
    }
    if text.ends_with(']') {
        let parser =
            jiff::fmt::temporal::DateTimeParser::new().disambiguation(jiff::tz::Disambiguation::Reject);
        return parser
            .parse_zoned_datetime(text)
            .map(|zoned| zoned.timestamp())
            .map_err(|error| error.to_string());
    }
    let (local, zone) = split_zone(text);
    let local = local_time(&local, now.date())?;
    let in_zone = |zone: &TimeZone| match zone.to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => Ok(offset),
        AmbiguousOffset::Fold { before, after } => Err(format!(
            "the clocks went back that night, so this time came twice; add {before} for the first or {after} for the second"
        )),
        AmbiguousOffset::Gap { .. } => {
            Err("the clocks went forward that night, and skipped this time".to_owned())
        }
    };
    let offset = match zone.as_deref() {
        None => in_zone(now.time_zone())?,
        Some(zone) if zone.starts_with(['+', '-']) => numeric_offset(zone)?,
        Some(zone) if zone.contains('/') && !zone.contains(['+']) => {
            in_zone(&TimeZone::get(zone).map_err(|_| format!("this host knows no time zone {zone}"))?)?
        }
        Some(zone) => abbreviation(zone, local, now.time_zone())?,
    };
    offset.to_timestamp(local).map_err(|error| error.to_string())
}

/// Takes the zone out of the text. It follows the time of day, with or without a space.
fn split_zone(text: &str) -> (String, Option<String>) {
    let mut words: Vec<&str> = text.split_whitespace().collect();
    let Some(clock) = words.iter().position(|word| word.contains(':') || word.get(8..9) == Some("T")) else {
        return (words.join(" "), None);
    };
    let word = words[clock];
    let time_starts = word.find(['T', 't']).filter(|&index| index >= 8).map_or(0, |index| index + 1);
    let attached =
        word[time_starts..].find(['+', '-', 'Z', 'z']).map(|index| word.split_at(time_starts + index));
    words[clock] = attached.map_or(word, |(time, _)| time);
    let is_year = |word: &&str| word.len() == 4 && word.bytes().all(|byte| byte.is_ascii_digit());
    let (year, mut zone): (Vec<&str>, Vec<&str>) = words.split_off(clock + 1).into_iter().partition(is_year);
    zone.splice(..0, attached.map(|(_, zone)| zone));
    words.extend(year);
    (words.join(" "), (!zone.is_empty()).then(|| zone.join(" ")))
}

fn local_time(text: &str, today: Date) -> Result<DateTime, String> {
    let (day, clock) = text.split_once(' ').unwrap_or(("today", text));
    let day = match day.to_lowercase().as_str() {
        "today" => Some(today),
        "yesterday" => today.yesterday().ok(),
        _ => None,
    };
    if let (Some(day), Ok(clock)) =
        (day, Time::strptime("%H:%M:%S%.f", clock).or_else(|_| Time::strptime("%H:%M", clock)))
    {
        return Ok(day.to_datetime(clock));
    }
    // ISO 8601, and then the style of `date` and of PostgreSQL's `DateStyle = Postgres`.
    let formats =
        ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M", "%a %b %e %H:%M:%S%.f %Y", "%a %e %b %H:%M:%S%.f %Y"];
    let is_zoned = text.get(10..).is_some_and(|rest| rest.contains(['+', '-', '[']));
    let iso = text.parse().ok().filter(|_| !is_zoned);
    let parsed = iso
        .or_else(|| formats.iter().find_map(|format| DateTime::strptime(format, text).ok()))
        .filter(|time: &DateTime| time.year() >= 1970);
    let day_or_month_first = text.find(['/', '.', '-']).is_some_and(|index| index <= 2);
    parsed.ok_or_else(|| {
        if day_or_month_first {
            "day and month could be either way round; write the date as 2026-03-14".into()
        } else {
            EXPECTED.into()
        }
    })
}

fn numeric_offset(text: &str) -> Result<Offset, String> {
    let digits = text[1..].replace(':', "");
    let (hours, minutes) = digits
        .split_at_checked(if digits.len() > 2 { digits.len() - 2 } else { digits.len() })
        .ok_or(EXPECTED)?;
    let number = |text: &str, limit| {
        if text.is_empty() { Some(0) } else { text.parse::<u8>().ok().filter(|&n| n < limit).map(i32::from) }
    };
    let seconds = number(hours, 16)
        .zip(number(minutes, 60))
        .filter(|_| !hours.is_empty())
        .map(|(hours, minutes)| hours * 3600 + minutes * 60);
    let signed = seconds.map(|seconds| if text.starts_with('-') { -seconds } else { seconds });
    signed
        .and_then(|seconds| Offset::from_seconds(seconds).ok())
        .ok_or_else(|| format!("{text} is not an offset such as +05:30"))
}

/// What this host's zone means by an abbreviation comes first, since that is what its logs show.
fn abbreviation(text: &str, local: DateTime, home: &TimeZone) -> Result<Offset, String> {
    let candidates =
        [home.to_ambiguous_timestamp(local).earlier(), home.to_ambiguous_timestamp(local).later()];
    let mut at_home = candidates.into_iter().flatten().map(|instant| home.to_offset_info(instant));
    let at_home =
        at_home.find(|info| info.abbreviation().eq_ignore_ascii_case(text)).map(|info| info.offset());
    let common = ABBREVIATIONS
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text))
        .map(|&(_, hours)| Offset::constant(hours));
    at_home.or(common).ok_or_else(|| {
        format!("the zone {text:?} is unknown, or means different things in different places; give an offset such as +05:30, or a name such as Asia/Kolkata")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_berlin(text: &str) -> Result<String, String> {
        let now = "2026-07-01T12:00+02:00[Europe/Berlin]".parse().unwrap();
        resolve(text, &now).map(|instant| instant.to_string())
    }

    #[test]
    fn every_spelling_gives_the_same_instant() {
        for text in [
            "2026-07-01 09:50",
            "2026-07-01T07:50:00Z",
            "2026-07-01 07:50:00.000 UTC",
            "2026-07-01 09:50:00+02",
            "2026-07-01 13:20+05:30",
            "2026-07-01 03:50:00 -0400",
            "2026-07-01 03:50 America/New_York",
            "2026-07-01 9:50 cest",
            "2026-07-01 08:50 CET",
            "2026-07-01T09:50+02:00[Europe/Berlin]",
            "20260701T075000Z",
            "Wed Jul  1 07:50:00 UTC 2026",
            "Wed Jul 01 09:50:00 2026 CEST",
            "today 09:50",
            "09:50",
            "2 hours 10 minutes ago",
            "130m ago",
        ] {
            assert_eq!(in_berlin(text).as_deref(), Ok("2026-07-01T07:50:00Z"), "{text}");
        }
        assert_eq!(in_berlin("2026-10-25 02:30 CET").unwrap(), "2026-10-25T01:30:00Z");
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_the_reason() {
        for (text, reason) in [
            ("2026-10-25 02:30", "came twice"),
            ("2026-03-29 02:30", "skipped"),
            ("2026-11-01 01:30 America/New_York", "came twice"),
            ("01/02/2026 10:00", "either way"),
            ("01-02-26 10:00", "either way"),
            ("2026-07-01 10:00 IST", "different things"),
            ("2026-07-01 10:00 UTC+2", "different things"),
            ("2026-07-01 10:00 pm", "unknown"),
            ("2026-07-01 10:00+99", "not an offset"),
            ("2026-02-30 10:00", "expected"),
            ("soon", "expected"),
            ("", "expected"),
        ] {
            assert!(
                in_berlin(text).is_err_and(|error| error.contains(reason)),
                "{text}: {:?}",
                in_berlin(text)
            );
        }
    }
}
