use anyhow::Result;
use pgreel_ops::inspect::{Share, Stats, stats};

use super::{Scope, name_or, relation, table};
use crate::output::{self, Progress, bytes};
use crate::settings::Settings;

const BAR_WIDTH: u64 = 50;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// How many relations and kinds to list. JSON has them all
    #[arg(long, default_value_t = 15, value_name = "N")]
    top: usize,
}

pub fn run(settings: &Settings, args: &Args) -> Result<()> {
    let stats = stats(&args.scope.open(settings)?, &Progress::new())?;
    output::report(settings.json(), &stats, |stats| describe(stats, args.top))
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn describe(stats: &Stats, top: usize) -> String {
    let (Some(from), Some(to), total) = (stats.from, stats.to, stats.total) else {
        return "No records in that range.".into();
    };
    let shares = |title: &str, items: &mut dyn Iterator<Item = (String, Share)>| {
        let row = |(name, share): (String, Share)| {
            let volume = share.bytes();
            vec![
                name,
                share.records.to_string(),
                bytes(volume).to_string(),
                percent(volume, total.bytes()),
                percent(share.image_bytes, volume),
            ]
        };
        let header = [title, "RECORDS", "SIZE", "SHARE", "IMAGES"].map(String::from).to_vec();
        table(&[header].into_iter().chain(items.take(top).map(row)).collect::<Vec<_>>(), &[1, 2, 3, 4])
    };
    let mut relations = stats.relations.iter().map(|item| {
        let database = if item.database_oid == 0 {
            "shared".into()
        } else {
            name_or(item.database.as_deref(), item.database_oid)
        };
        (format!("{} ({database})", relation(&item.name)), item.share)
    });
    let mut kinds = stats.kinds.iter().map(|item| (format!("{}/{}", item.rmgr, item.kind), item.share));

    let (zone, most) = (
        jiff::tz::TimeZone::system(),
        stats.over_time.iter().map(|interval| interval.bytes).max().unwrap_or(0),
    );
    let bars = stats.over_time.iter().map(|interval| {
        let start =
            interval.start.to_zoned_datetime(zone.clone()).strftime("%Y-%m-%d %H:%M:%S%:z").to_string();
        vec![
            start,
            bytes(interval.bytes).to_string(),
            "█".repeat((interval.bytes * BAR_WIDTH).div_ceil(most.max(1)) as usize),
        ]
    });
    format!(
        "{} in {} records from {from} to {to}; {} of it is page images.\n\n{}\n{}\n{}",
        bytes(total.bytes()),
        total.records,
        percent(total.image_bytes, total.bytes()),
        shares("RELATION", &mut relations),
        shares("KIND", &mut kinds),
        table(&bars.collect::<Vec<_>>(), &[1])
    )
}
