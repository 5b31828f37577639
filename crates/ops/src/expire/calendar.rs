//! Days, weeks, months and years, all in UTC, so that every host judges alike.

use jiff::civil::Date;
use jiff::tz::Offset;
use jiff::{Span, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Period {
    Day,
    /// From Monday.
    Week,
    Month,
    Year,
}

impl Period {
    /// The first day of the period that holds this time.
    pub(super) fn around(self, time: Timestamp) -> Date {
        let day = Offset::UTC.to_datetime(time).date();
        match self {
            Period::Day => day,
            Period::Week => day.saturating_sub(Span::new().days(day.weekday().to_monday_zero_offset())),
            Period::Month => day.first_of_month(),
            Period::Year => day.first_of_year(),
        }
    }
}

/// The time this long before `now`. A month before 31 March is the last day of February.
pub(super) fn before(now: Timestamp, span: Span) -> Timestamp {
    let then = Offset::UTC.to_datetime(now).checked_sub(span.abs());
    then.and_then(|then| Offset::UTC.to_timestamp(then)).unwrap_or(Timestamp::MIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    #[test]
    fn a_week_runs_from_monday_across_the_new_year() {
        let week = |text| Period::Week.around(at(text)).to_string();
        assert_eq!(week("2027-01-03T23:59:59Z"), "2026-12-28");
        assert_eq!(week("2027-01-04T00:00:00Z"), "2027-01-04");
        assert_eq!(Period::Year.around(at("2027-01-01T00:30:00+01:00")).to_string(), "2026-01-01");
    }

    #[test]
    fn months_and_years_have_their_real_lengths() {
        let back = |span: &str| before(at("2028-03-31T12:00:00Z"), span.parse().unwrap());
        assert_eq!(back("1 month"), at("2028-02-29T12:00:00Z"));
        assert_eq!(back("1 year 36 hours"), at("2027-03-30T00:00:00Z"));
        assert_eq!(back("19000 years"), Timestamp::MIN);
    }
}
