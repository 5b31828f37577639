//! Instants. Whatever could mean two of them is refused.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, ZonedDateTime};

use super::duration::span;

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
        let span = span(text)?.ok_or(EXPECTED)?;
        return now.checked_add(span).map(|then| then.timestamp()).map_err(|error| error.to_string());
    }
    if let Some(seconds) = text.strip_prefix('@') {
        return since_epoch(seconds);
    }
    if text.ends_with(']') {
        let parser =
            jiff::fmt::temporal::DateTimeParser::new().disambiguation(jiff::tz::Disambiguation::Reject);
        return parser
            .parse_zoned_datetime(text)
            .map(|zoned| zoned.timestamp())
            .map_err(|error| error.to_string());
    }
    let (local, zone) = split_zone(&with_24_hours(text)?);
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

/// Seconds since 1970, as `date +%s` and `extract(epoch from …)` print them.
fn since_epoch(seconds: &str) -> Result<Timestamp, String> {
    let is_number = seconds.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let elapsed = format!("{seconds}s").parse::<SignedDuration>().ok().filter(|_| is_number);
    elapsed
        .and_then(|elapsed| Timestamp::UNIX_EPOCH.checked_add(elapsed).ok())
        .ok_or_else(|| "expected seconds since 1970, not milliseconds, as in @1773477000".into())
}

/// Rewrites `4:30 PM` as `16:30`, and `4pm` as `16:00`.
fn with_24_hours(text: &str) -> Result<String, String> {
    let mut words: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        let lower = word.to_lowercase();
        let halves = [("am", 0), ("a.m.", 0), ("pm", 12), ("p.m.", 12)];
        let half = halves.iter().find_map(|&(suffix, hours)| Some((lower.strip_suffix(suffix)?, hours)));
        // The name of a zone can end so too, as Europe/Amsterdam does.
        let Some((attached, half)) = half.filter(|(clock, _)| !clock.contains(char::is_alphabetic)) else {
            words.push(word.to_owned());
            continue;
        };
        let clock = if attached.is_empty() { words.pop().unwrap_or_default() } else { attached.to_owned() };
        let (hour, rest) = clock.split_once(':').unwrap_or((&clock, "00"));
        let hour = hour.parse::<u8>().ok().filter(|hour| (1..=12).contains(hour));
        let hour = hour.ok_or("AM and PM follow an hour from 1 to 12")?;
        words.push(format!("{:02}:{rest}", hour % 12 + half));
    }
    Ok(words.join(" "))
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
    // ISO 8601, systemd's style, and then those of `date` and of PostgreSQL's `DateStyle = Postgres`.
    let formats = [
        "%Y-%m-%d %H:%M:%S%.f",
        "%Y-%m-%d %H:%M",
        "%a %Y-%m-%d %H:%M:%S%.f",
        "%a %Y-%m-%d %H:%M",
        "%a %b %e %H:%M:%S%.f %Y",
        "%a %e %b %H:%M:%S%.f %Y",
        "%a %e %b %Y %H:%M:%S%.f",
        "%a, %e %b %Y %H:%M:%S%.f",
    ];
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
            "130 Minutes Ago",
            "an hour 70 minutes ago",
            "9:50 AM",
            "today 9:50am",
            "2026-07-01 9:50\u{202f}a.m. Europe/Amsterdam",
            "2026-07-01 1:20 PM +05:30",
            "2026-07-01 12:50 AM PDT",
            "2026-07-01 12:50 pm +05",
            "Wed Jul  1 07:50:00 AM UTC 2026",
            "Wed 01 Jul 2026 04:50:00 PM JST",
            "Wed, 01 Jul 2026 09:50:00 +0200",
            "Wed 2026-07-01 07:50:00 UTC",
            "@1782892200",
        ] {
            assert_eq!(in_berlin(text).as_deref(), Ok("2026-07-01T07:50:00Z"), "{text}");
        }
        assert_eq!(in_berlin("2026-10-25 02:30 CET").unwrap(), "2026-10-25T01:30:00Z");
        assert_eq!(in_berlin("yesterday 4pm").unwrap(), "2026-06-30T14:00:00Z");
        assert_eq!(in_berlin("@1782892200.25").unwrap(), "2026-07-01T07:50:00.25Z");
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
            ("2026-07-01 16:00 am", "from 1 to 12"),
            ("Tue 2026-07-01 07:50:00 UTC", "expected"),
            ("@1782892200000", "not milliseconds"),
            ("1M ago", "months or minutes"),
            ("1 M ago", "months or minutes"),
            ("2h 1M AGO", "months or minutes"),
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
