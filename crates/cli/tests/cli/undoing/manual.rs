//! The commands of the manual's page on accidents, and of the README, with the output that they show.

use pgreel_testkit::newest;

use super::Site;

const PAGE: &str = include_str!("../../../../../docs/past.md");
const README: &str = include_str!("../../../../../README.md");
const STATUSES: &str = "select string_agg(status || ' ' || n, ', ' order by status) \
                        from (select status, count(*) n from orders group by 1) s";

fn shop() -> Site {
    let mut site = Site::new(&newest(), "create database shop");
    site.database = "shop".into();
    site.sql(
        "create table orders (id int primary key, status text);
         insert into orders select g, (array['shipped', 'paid'])[1 + g % 2] from generate_series(1, 5000) g;
         create table invoices as select generate_series(1, 300) id",
    );
    site
}

/// The words of each line, with `#` for a date, a time, a position, a path or a system identifier.
fn pattern(text: &str) -> String {
    let word = |word| {
        let word: &str = word;
        let is_volatile = word.trim_start_matches('(').starts_with(|c: char| c.is_ascii_digit())
            && (word.len() > 15 || word.contains(['/', ':', '-']));
        if is_volatile || word.starts_with('/') { "#" } else { word }
    };
    text.lines().map(|line| line.split_whitespace().map(word).collect::<Vec<_>>().join(" ") + "\n").collect()
}

/// Runs each `$` line. It must print what follows it, where `...` stands for any lines. Returns how many ran.
fn follow(site: &Site, page: &str, xids: &[(&str, &str)]) -> usize {
    let blocks = page.split("```console").skip(1).filter_map(|rest| rest.split("```").next());
    let steps: Vec<&str> = blocks.flat_map(|block| block.split("\n$ ").skip(1)).collect();
    for step in &steps {
        let words =
            step.split_inclusive([' ', '\n']).map(|word| match xids.iter().find(|it| it.0 == word.trim()) {
                Some((shown, real)) => word.replace(shown, real),
                None => word.to_owned(),
            });
        let step: String = words.collect();
        let (line, shown) = step.split_once('\n').unwrap_or((&step, ""));
        let outcome = site.shell(line);
        assert_eq!(outcome.status.success(), !shown.contains("ERROR"), "{outcome}");
        // The manual shows the server's messages and the result, and leaves out pgreel's log.
        let messages = outcome.stderr.split_inclusive('\n').filter(|line| line.contains(":  "));
        let printed = pattern(&(messages.collect::<String>() + &outcome.stdout));
        let shown = pattern(shown);
        let (mut rest, mut parts) = (printed.as_str(), shown.split("...\n"));
        rest = rest.strip_prefix(parts.next().unwrap()).unwrap_or_else(|| panic!("{shown}{outcome}"));
        for part in parts {
            rest = rest.split_once(part).unwrap_or_else(|| panic!("{part}{outcome}")).1;
        }
        assert!(rest.is_empty() || shown.ends_with("...\n"), "{shown}{outcome}");
    }
    steps.len()
}

#[test]
fn the_manual_leads_from_a_bad_statement_to_the_rows_being_back() {
    let site = shop();
    let update =
        site.sql("begin; update orders set status = 'cancelled'; select pg_current_xact_id(); commit");
    site.sql("update orders set status = 'returned' where id = 42; insert into orders values (5001, 'new')");
    let (undoing, extracting) = PAGE.split_once("\n## Get a table back").unwrap();
    assert_eq!(follow(&site, undoing, &[("812", &update)]), 6);
    assert_eq!(site.sql(STATUSES), "new 1, paid 2500, returned 1, shipped 2499");

    let drop = site.commit("drop table invoices");
    assert_eq!(follow(&site, extracting, &[("812", &update), ("840", &drop)]), 5);
    assert_eq!(site.sql("select sum(id) from invoices"), "45150");
}

#[test]
fn the_readme_undoes_an_update_and_keeps_later_orders() {
    let site = shop();
    let update = site.commit("update orders set status = 'cancelled'");
    site.commit("insert into orders values (5001, 'new')");
    assert_eq!(follow(&site, README, &[("812", &update)]), 3);
    assert_eq!(site.sql(STATUSES), "new 1, paid 2500, shipped 2500");
}
