//! Lengths of time. Whatever could mean two of them is refused.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// A length of time. A day has 24 hours.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span = span(text)?.ok_or("expected a number with a unit, such as 90s, 12h or 7 days")?;
    let exact = span.to_duration(SpanRelativeTo::days_are_24_hours());
    let exact = exact.map_err(|_| "months and years differ in length; give it in days")?;
    exact.try_into().map_err(|_| "it cannot be negative".into())
}

/// The greatest age that passes, if there is one.
#[derive(Clone, Copy)]
pub struct Limit(pub Option<Duration>);

pub fn limit(text: &str) -> Result<Limit, String> {
    match text.trim().to_lowercase().as_str() {
        "off" | "none" | "false" => Ok(Limit(None)),
        _ => duration(text).map(Some).map(Limit).map_err(|why| format!("{why}. \"off\" sets no limit")),
    }
}

/// How long something is kept. Other backup tools take `6m` for months here, and minutes would delete nearly all.
pub fn retention(text: &str) -> Result<Span, String> {
    refuse_unit(text, "m")?;
    let span = span(text)?.ok_or("expected a number with a unit, such as 14 days or 6 months")?;
    if span.is_positive() { Ok(span) } else { Err("it must be more than nothing".into()) }
}

/// A span as jiff reads one, in any case and with "a" or "an" for 1. `None` if the text is no span.
pub(super) fn span(text: &str) -> Result<Option<Span>, String> {
    refuse_unit(text, "M")?;
    let text = text.to_lowercase();
    let words = text.split_whitespace().map(|word| if matches!(word, "a" | "an") { "1" } else { word });
    Ok(words.collect::<Vec<_>>().join(" ").parse().ok())
}

fn refuse_unit(text: &str, unit: &str) -> Result<(), String> {
    // ISO 8601 tells the two apart by their place: P1M and PT1M.
    let is_iso = text.trim_start().starts_with(['P', 'p']);
    if !is_iso && text.split(|c: char| !c.is_alphabetic()).any(|word| word == unit) {
        return Err(format!(
            "\"{unit}\" could mean months or minutes; write the unit out, as in \"6 months\" or \"6 minutes\""
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_of_fixed_length() {
        for text in ["2 weeks", "14 Days", "14D", " 14\u{a0}days ", "P14D", "a week 7 days"] {
            assert_eq!(duration(text), Ok(Duration::from_hours(336)), "{text}");
        }
        assert_eq!(duration("1m 30s"), Ok(Duration::from_secs(90)));
        for text in ["7", "1 month", "1mo", "P1M", "3d ago"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_m_that_could_be_months_is_refused_with_both_readings() {
        let is_refused = |why: Option<String>| why.is_some_and(|why| why.contains("months or minutes"));
        for text in ["1M", "1 M", "1d1M", "1.5M"] {
            assert!(is_refused(duration(text).err()) && is_refused(retention(text).err()), "{text}");
        }
        for text in ["6m", "6 m", "6m 2s"] {
            assert!(is_refused(retention(text).err()), "{text}");
        }
        for text in ["6min", "6 minutes", "PT6M"] {
            assert_eq!(retention(text).unwrap().to_string(), "PT6M", "{text}");
        }
        for text in ["6mo", "6 Months", "P6M"] {
            assert_eq!(retention(text).unwrap().to_string(), "P6M", "{text}");
        }
    }
}
