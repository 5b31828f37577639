//! Seeded random transactions, judged by comparing whole tables.

use std::collections::BTreeMap;

use fastrand::Rng;
use pgreel_testkit::{Postgres, test_each_major};
use serde_json::Value;

use super::Site;

const TABLES: [&str; 8] =
    ["customer", "orders", "audit", "sale", "refund", "keyless", "heir", "Odd \"Types\""];

/// `#` is a condition that holds for a random share of the rows.
const FILLS: [&str; 8] = [
    "insert into customer (id, email, seat, note) select (random() * 1e6)::int, noise(1), null, awkward() \
     from generate_series(1, 30) where not exists (select from customer offset 200)",
    "insert into orders (customer, referrer, amount) select id, lag(id) over (order by id), 1 + random() from customer where #",
    "insert into sale select random() * 6, random() * 300, awkward() from generate_series(1, 60) \
     on conflict do nothing",
    "insert into refund select region, id from sale where # limit 20",
    "insert into keyless select random() * 3, pick('a'::text, 'b', null), '{}' from generate_series(1, 20)",
    "insert into heir select random() * 3, awkward(), null from generate_series(1, 10)",
    "insert into \"Odd \"\"Types\"\"\" select o.* from (select odd() x from generate_series(1, 8) offset 0) s, lateral (select (x).*) o",
    "update customer set seat = id where #",
];

const CHANGES: [&str; 24] = [
    "update customer set note = awkward() where #",
    "update customer set note = noise(300) where # and id % 3 = 0",
    "update customer set note = note || 'tail' where #",
    "update customer set id = -id where #",
    "update customer set ticket = default where #",
    "update customer set seat = (select min(seat) + max(seat) from customer) - seat",
    // Neighbours swap a value that is unique at every moment.
    "create temporary table swap on commit drop as select id, coalesce(lag(email) over w, last_value(email) over \
     (w rows between unbounded preceding and unbounded following)) email from customer window w as (order by id); \
     update customer set email = null; update customer c set email = s.email from swap s where s.id = c.id; drop table swap",
    "delete from customer where # and id % 2 = 0",
    "update orders set amount = amount * 2 where #",
    "delete from orders where #",
    "select count(*) from (select from orders where # for share) locked",
    "update sale set region = (region + 3) % 7, id = id + 1000 where #",
    "update sale set note = noise(1) where #",
    "insert into sale select region, id, 'again' from sale where # on conflict (region, id) do update set note = excluded.note",
    "delete from sale where # and id % 2 = 0",
    "with gone as (delete from sale_low where # returning *) insert into sale select region, id, pick(note, 'new') from gone",
    "update keyless set n = n + 1 where #",
    "update keyless set n = n where #",
    "delete from keyless where #",
    "copy keyless (n, note) from stdin;\n1\ta\n1\ta\n2\t\\N\n\\.\nselect",
    "update \"Odd \"\"Types\"\"\" set (f, n, i, jb, pair) = (select f, n, i, jb, pair from odd() where \"the key\" is not null) where #",
    "update \"Odd \"\"Types\"\"\" set \"the key\" = noise(1) || coalesce(awkward(), '') where #",
    "delete from \"Odd \"\"Types\"\"\" where #",
    "analyze keyless",
];

type Row = Vec<Option<String>>;
/// How often each row is there, by table.
type Rows = BTreeMap<(String, Row), i64>;

fn statements(random: &mut Rng) -> String {
    let (mut script, mut savepoints) = (format!("select setseed({});", random.f64()), 0);
    for _ in 0..random.u32(8..24) {
        let statement = match random.u32(..20) {
            0..2 => {
                savepoints += 1;
                "savepoint s"
            }
            2 if savepoints > 0 => "rollback to s",
            3 if savepoints > 0 => {
                savepoints -= 1;
                "release s"
            }
            4 => ["select pg_switch_wal()", "checkpoint"][random.usize(..2)],
            5..8 => FILLS[random.usize(..FILLS.len())],
            _ => CHANGES[random.usize(..CHANGES.len())],
        };
        let statement = statement.replace('#', &format!("random() < {:.2}", random.f64()));
        // Now and then a statement breaks a constraint by chance, and is rolled back by itself.
        script += &match statement.starts_with(['u', 'i']) && !statement.contains("; ") {
            true => format!("do $try$ begin {statement}; exception when unique_violation then end $try$;\n"),
            false => format!("{statement};\n"),
        };
    }
    script
}

/// The text of every value, as PostgreSQL itself prints it.
fn snapshot(site: &Site) -> Rows {
    let mut script = String::from(
        "set search_path = pg_catalog; set datestyle = iso; set intervalstyle = postgres; set extra_float_digits = 1; \
         set timezone = utc; set bytea_output = hex; set lc_monetary = 'C';\n\\pset null '<null>'\n\
         \\pset fieldsep '<field>'\n\\pset recordsep '<row>'\n",
    );
    for table in TABLES {
        let only = if table == "sale" { "" } else { "only" };
        script +=
            &format!("select '{table}', *, '<row>' from {only} public.\"{}\";", table.replace('"', "\"\""));
    }
    let mut rows = Rows::new();
    for line in site.sql(script).split("<row>").filter_map(|line| line.strip_suffix("<field>")) {
        let mut fields = line.trim_start_matches('\n').split("<field>");
        let table = fields.next().unwrap().to_owned();
        *rows
            .entry((table, fields.map(|field| (field != "<null>").then(|| field.to_owned())).collect()))
            .or_default() += 1;
    }
    rows
}

/// Every row that the diff lists on this side.
fn listed(diff: &Value, side: &str) -> Rows {
    let mut rows = Rows::new();
    for table in diff["tables"].as_array().unwrap() {
        let (columns, changes) = (table["columns"].as_array().unwrap(), table["rows"].as_array().unwrap());
        let total: u64 =
            ["deleted", "inserted", "updated"].iter().map(|kind| table[kind].as_u64().unwrap()).sum();
        assert_eq!(total, changes.len() as u64);
        for change in changes.iter().filter(|change| !change[side].is_null()) {
            assert_ne!(change["old"], change["new"]);
            let value = |column: &Value| change[side][column.as_str().unwrap()].as_str().map(String::from);
            let name = table["name"].as_str().unwrap().to_owned();
            *rows.entry((name, columns.iter().map(value).collect())).or_default() += 1;
        }
    }
    rows
}

fn minus(left: &Rows, right: &Rows) -> Rows {
    let mut rest = left.clone();
    right.iter().for_each(|(row, count)| *rest.entry(row.clone()).or_default() -= count);
    rest.retain(|_, count| *count != 0);
    rest
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().unwrap())
}

test_each_major!(diff_equals_a_full_comparison_and_undo_gives_the_rows_of_before);
fn diff_equals_a_full_comparison_and_undo_gives_the_rows_of_before(postgres: &Postgres) {
    let seed = number("PGREEL_TEST_SEED").unwrap_or(0) * 100 + u64::from(postgres.major());
    let (mut random, fill) = (Rng::with_seed(seed), FILLS.join(";").replace('#', "random() < 0.7"));
    let site =
        Site::new(postgres, &format!("{} select setseed(0); {fill}; {fill}", include_str!("random.sql")));
    if postgres.major() >= 18 {
        site.sql("alter table orders add halved bigint generated always as (id / 2) virtual");
    }
    let mut changed_rows = 0;
    for round in 0..number("PGREEL_TEST_ROUNDS").unwrap_or(3) {
        let refill = FILLS[round as usize % FILLS.len()].replace('#', "random() < 0.3");
        site.sql(format!("begin; {} commit; vacuum keyless, sale;", statements(&mut random)));
        site.sql(format!(
            "select setseed(0.{round}); do $$ begin {refill}; exception when unique_violation then end $$"
        ));
        let before = snapshot(&site);
        // Rows that never commit lie on the same pages.
        let mut other = site.server.session();
        other.sql("begin; insert into keyless values (1, 'a', '{}'); insert into audit values ('INSERT', 1)");
        let script = statements(&mut random);
        let xid = site.commit(&format!("{script} insert into audit values ('round', {round})"));
        drop(other);
        let (after, diff) = (snapshot(&site), site.diff(&xid));
        let context = format!("seed {seed}, round {round}:\n{script}");

        let (old, new) = (listed(&diff, "old"), listed(&diff, "new"));
        assert_eq!(diff["other_changes"], serde_json::json!([]), "{context}");
        assert_eq!(minus(&minus(&new, &old), &minus(&after, &before)), Rows::new(), "{context}");
        for (listed, all) in [(&old, &before), (&new, &after)] {
            assert!(
                minus(all, listed).values().all(|&count| count > 0),
                "a row that was not there; {context}"
            );
        }
        let undone = site.undo(&xid, &[]);
        assert!(undone.status.success(), "{undone}{context}");
        assert_eq!(minus(&snapshot(&site), &before), Rows::new(), "{context}");
        changed_rows += old.values().chain(new.values()).sum::<i64>();
    }
    assert!(changed_rows > 200, "only {changed_rows} rows were compared");
    assert_eq!(
        site.sql(
            "select string_agg(tgenabled::text, '' order by tgname) from pg_trigger where not tgisinternal"
        ),
        "OA"
    );
    assert_eq!(site.sql("select count(*) from pg_trigger where tgisinternal and tgenabled <> 'O'"), "0");
    println!("seed {seed}: {changed_rows} old and new rows");
}
