//! A page that cannot be had is an error, and never a wrong answer.

use std::fs;

use pgreel_testkit::process::{self, Signal};
use pgreel_testkit::{Cluster, Fault, FaultyProxy, Minio, Opened, Run, newest, scratch};

use super::{Shop, TOTAL};
use crate::support::{binary, flip};

#[test]
fn a_damaged_or_missing_object_gives_the_right_answer_or_an_error() {
    let shop = Shop::new();
    for folder in ["packs", "maps", "wal"] {
        let (objects, mut errors) = (shop.objects(folder), 0);
        // The newest segments are those of the update.
        let mut largest: Vec<_> =
            objects.iter().rev().take(if folder == "wal" { 5 } else { usize::MAX }).collect();
        largest.sort_by_key(|path| std::cmp::Reverse(fs::metadata(path).unwrap().len()));
        for (path, is_removed) in largest.into_iter().take(2).flat_map(|path| [(path, false), (path, true)]) {
            let sound = fs::read(path).unwrap();
            if is_removed {
                fs::remove_file(path).unwrap()
            } else {
                flip(path, sound.len() as isize / 2)
            }
            let outcome = shop.total();
            if outcome.status.success() {
                assert_eq!(outcome.stdout.trim(), Shop::LAST_TOTAL, "{}", path.display());
            } else {
                let name = path.file_name().unwrap().to_str().unwrap();
                assert!(outcome.stdout.is_empty() && outcome.stderr.contains(name), "{name}: {outcome}");
                errors += 1;
            }
            fs::write(path, sound).unwrap();
            for note in
                ["damage", "damaged-packs", "broken-backups"].map(|folder| shop.objects(folder)).concat()
            {
                fs::remove_file(note).unwrap();
            }
        }
        assert!(errors >= 2, "{errors} errors in {folder}");
    }
    assert_eq!(shop.total().success().stdout.trim(), Shop::LAST_TOTAL);
}

#[test]
fn a_query_can_be_cancelled_while_it_waits_for_a_page_and_fails_when_the_provider_dies() {
    let shop = Shop::new();
    let opened = shop.serve(&[]);
    // The session has what it needs of the catalogs before the provider stops.
    let (pid, warm) =
        (opened.pid(), format!("explain {TOTAL}; set statement_timeout = 0; {TOTAL} where id = 1"));
    // The server would otherwise be stopped as soon as the provider has died.
    let guard =
        process::descendants(pid).into_iter().find(|&pid| process::name(pid).unwrap() != "postgres").unwrap();
    process::signal(guard, Signal::SIGKILL);
    // Its other threads go on until one has taken the signal.
    let stop = format!("kill -STOP {pid}; until grep -q '^State:.T' /proc/{pid}/status; do :; done");
    let script = format!(
        "{warm};\n\\! {stop}\nset statement_timeout = 100; {TOTAL}; reset statement_timeout;\n\
         \\! kill -KILL {pid}\n{TOTAL};\n"
    );
    let mut psql = opened.command("psql");
    let outcome = psql.arg("-qAtX").input(script).outcome();
    assert!(outcome.stdout.ends_with("\n1|1\n"), "{outcome}");
    let errors: Vec<_> = outcome.stderr.lines().collect();
    assert!(
        errors.len() == 2 && errors[0].contains("cancel") && errors[1].contains("Input/output error"),
        "{outcome}"
    );

    assert_eq!(shop.total().success().stderr_has("a killed pgreel left").stdout.trim(), Shop::LAST_TOTAL);
    assert_eq!(shop.temporary(), [""; 0]);
}

#[test]
fn an_encrypted_bucket_opens_with_keys_that_only_read_and_an_outage_is_an_error_that_passes() {
    let (postgres, minio, dir) = (newest(), Minio::start(), scratch());
    let writer =
        binary().repo(minio.url("repo")).envs(minio.env()).env("PGREEL_KEY_FILE", dir.path().join("key"));
    writer.env("PGREEL_PASSPHRASE", "a long passphrase").run(["init", "--encrypt"]).success();
    let push = format!("'{}' wal push %p", writer.path().display());
    let variables = writer.command();
    let variables = variables.get_envs().filter_map(|(name, value)| name.to_str().zip(value?.to_str()));
    let builder =
        Cluster::builder(&postgres).segment_size_mb(1).set("archive_mode", "on").set("archive_command", push);
    let server = Shop::fill(builder.envs(variables.filter(|(name, _)| *name != "PGHOST")).start(), &writer);
    server.archive_now();

    let policy = r#"{"Version": "2012-10-17", "Statement": [
        {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}]}"#;
    let proxy = FaultyProxy::start(&minio);
    let mut keys = minio.env_limited_to(policy);
    keys.retain(|(name, _)| *name != "AWS_ENDPOINT_URL");
    let reader =
        writer.envs(proxy.env()).envs(keys).env("PGREEL_RETRY_SECONDS", "0.2").env("TMPDIR", dir.path());
    let opened = Opened::start(&reader, &postgres, &[]);
    assert_eq!(opened.sql("select amount from orders where id = 1"), "1");
    assert!(!opened.log().contains("warning"), "{}", opened.log());

    proxy.inject(|_| Some(Fault::Status(503)));
    // The login itself may need a page of the catalogs that no session has read.
    let outcome = opened.psql().input(TOTAL).outcome().stderr_has("Input/output error");
    assert!(!outcome.status.success() && outcome.stdout.is_empty(), "{outcome}");
    assert!(opened.log().contains("503"), "{}", opened.log());
    proxy.heal();
    assert_eq!(opened.sql(TOTAL), Shop::LAST_TOTAL);
}
