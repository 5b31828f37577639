//! Tables as they were.

use pgreel_testkit::{Postgres, Run, newest, test_each_major};

use super::Site;

/// All that psql can tell of the tables. Its `\d` is too old for some servers, so this asks the catalogs.
const DESCRIPTION: &str = "
    with c as (select * from pg_class where relnamespace = 'shop'::regnamespace and relkind <> 'v' and relname !~ '^old')
    select line from c, lateral (
        select concat_ws(' ', relkind, relowner::regrole, coalesce(relacl, acldefault(case relkind when 'S' then 's' else 'r' end::\"char\", relowner)),
            reloptions, relrowsecurity, relreplident,
            pg_get_partkeydef(c.oid), pg_get_expr(relpartbound, c.oid), obj_description(c.oid),
            (select reloptions from pg_class t where t.oid = c.reltoastrelid))
        union all select concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attcollation, attidentity,
            attgenerated, attstorage, attstattarget, attacl, attinhcount, col_description(c.oid, attnum), pg_get_expr(adbin, adrelid))
            from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
            where attrelid = c.oid and attnum > 0 and not attisdropped
        union all select concat_ws(' ', case when conparentid = 0 or contype <> 'f' then conname end, pg_get_constraintdef(oid), conparentid = 0)
            from pg_constraint where conrelid = c.oid
        union all select concat_ws(' ', pg_get_indexdef(c.oid), indisvalid, indisclustered, indisreplident)
            from pg_index where indexrelid = c.oid
        union all select inhparent::regclass::text from pg_inherits where inhrelid = c.oid
        union all select pg_get_triggerdef(oid) || tgenabled::text from pg_trigger where tgrelid = c.oid and not tgisinternal
        union all select pg_get_ruledef(oid) from pg_rewrite where ev_class = c.oid
        union all select pg_get_statisticsobjdef(oid) from pg_statistic_ext where stxrelid = c.oid
        union all select p::text from pg_policies p where tablename = relname
        union all select (seqtypid, seqstart, seqincrement, seqmax)::text from pg_sequence where seqrelid = c.oid
    ) l (text), concat(relname, ': ', text) line order by 1";

fn contents(site: &Site, table: &str) -> String {
    site.sql(format!("select count(*), md5(string_agg(t::text, '' order by t::text)) from {table} t"))
}

test_each_major!(dropped_tables_come_back_with_all_that_belonged_to_them);
fn dropped_tables_come_back_with_all_that_belonged_to_them(postgres: &Postgres) {
    let site = Site::new(postgres, "select");
    site.sql(include_str!("extract.sql"));
    let state = || (site.sql(DESCRIPTION), contents(&site, "shop.orders"), contents(&site, "shop.base"));
    let assert_is_back = |before: &(String, String, String)| {
        let now = state();
        let missing = |a: &'_ str, b: &str| {
            a.lines().filter(|line| !b.lines().any(|it| it == *line)).map(String::from).collect::<Vec<_>>()
        };
        assert_eq!(missing(&now.0, &before.0), missing(&before.0, &now.0));
        assert_eq!(&now, before);
    };
    let before = state();
    let xid = site.commit("drop table shop.orders, shop.base cascade");
    site.shell(&site.advice("extract", &[])).success().stderr_has("view shop.recent depended on the table");
    assert_is_back(&before);
    assert_eq!(site.sql("select nextval('shop.orders_id_seq') > max(id), nextval('shop.orders_number_seq') > max(number) from shop.orders"), "t|t");

    // A copy is tied to nothing, runs no trigger, and is open to nobody.
    site.load(&site.script(&["extract", "--table", "orders", "--as", "old", "--xid", &xid, "--exclusive"]))
        .success();
    assert_eq!(contents(&site, "shop.old"), before.1);
    let indexes = |table: &str| {
        site.sql(format!("select count(*) from pg_partition_tree('{table}') join pg_index on indrelid = relid and indisvalid"))
    };
    assert_eq!(indexes("shop.old"), indexes("shop.orders"));
    assert_eq!(
        site.sql("select has_table_privilege('everyone', 'shop.old', 'select'), count(*) from shop.old_low"),
        "f|250"
    );
    site.sql("begin; drop table shop.line, shop.orders, shop.customer; insert into shop.old (region, amount) values (7, 1); rollback");

    // A partition goes back into its table.
    site.sql("truncate shop.line; alter table shop.line drop constraint of_order; drop table shop.old");
    let before = state();
    // In the past, the prepared transaction's lock must not keep the table from being read.
    site.sql("begin; drop table shop.rest; prepare transaction 'p'; commit prepared 'p'");
    site.server.archive_now();
    site.shell(&site.advice("extract", &[])).success();
    assert_is_back(&before);
}

test_each_major!(the_tables_of_a_dropped_schema_come_back_with_what_they_were_made_from);
fn the_tables_of_a_dropped_schema_come_back_with_what_they_were_made_from(postgres: &Postgres) {
    let site = Site::new(postgres, include_str!("schema.sql"));
    let state = || {
        let others = site.sql(
            "select pg_get_functiondef(oid), proowner::regrole, coalesce(proacl, acldefault('f', proowner)) @> '=X/owner',
                 has_function_privilege('clerk', oid, 'execute')
             from pg_proc where proowner = 'owner'::regrole order by proname;
             select enum_range(null::shop.mood), pg_get_constraintdef(oid) from pg_constraint where conname = 'positive';
             select relpersistence from pg_class where relname = 'cache'",
        );
        (site.sql(DESCRIPTION), others, site.rows("shop.t"))
    };
    let before = state();
    site.sql("create materialized view shop.summary as table shop.t; alter default privileges grant execute on functions to clerk");
    site.commit("drop schema shop cascade");
    let loaded = site.shell(&site.advice("extract", &[])).success().stderr_has("type shop.mood was missing");
    loaded.stderr_has("shop.cache is unlogged").stderr_has("shop.summary is a materialized view");
    assert_eq!(state(), before);
    assert_eq!(
        site.sql(
            "insert into shop.t (name) values ('B') returning id > 500, n; select to_regtype('shop.unused')"
        ),
        "t|8"
    );
}

#[test]
fn a_name_must_mean_one_table_that_has_rows() {
    let site = Site::new(
        &newest(),
        "create table orders as select 1 id, E'a,\"b\"\\n' note, null::int n; create view recent as select 1;
         create unlogged table cache (n int); create materialized view summary as select 5 n; create table bare ();
         insert into bare default values; create database shop; \\c shop
         create table orders as select 2 id; create table only_here ()",
    );
    let xid = site.commit("drop table bare");
    let extract = |args: &[&str]| site.pgreel.run([&["extract", "--table"], args].concat());
    extract(&["orders"]).code(1).stderr_has("several tables").stderr_has("public.orders of database shop");
    extract(&["ordres", "--database", "shop"]).code(1).stderr_has("There is public.orders of database shop");
    extract(&["orders", "--database", "shpo"]).code(1).stderr_has("There are: postgres, shop");
    extract(&["bare", "--xid", &xid]).code(1).stderr_has("add --exclusive");
    extract(&["recent"]).code(1).stderr_has("is a view");
    extract(&["cache"]).code(1).stderr_has("is unlogged");
    extract(&["summary"]).code(1).stderr_has("--as NAME");
    extract(&["summary", "--table", "only_here"]).code(1).stderr_has("once for each database");
    extract(&["summary", "--table", "bare", "--as", "x"]).code(1).stderr_has("each --table needs one --as");
    extract(&["summary", "--as", &"x".repeat(64)]).code(1).stderr_has("63 bytes");

    assert_eq!(
        extract(&["orders", "-d", "postgres", "--csv"]).success().stdout,
        "id,note,n\n1,\"a,\"\"b\"\"\n\",\n"
    );
    let script = site.script(&["extract", "--table", "orders", "--database", "shop"]);
    site.load(&script).code(3).stderr_has("public.orders exists already").stderr_has("--as NAME");
    site.server.psql("template1").input(&script).succeed();
    let flags = ["--table", "summary", "--as", "new.Rows", "--table", "bare", "--as", "bare", "--exclusive"];
    site.load(&site.script(&[&["extract", "--xid", &xid], &flags[..]].concat())).success();
    assert_eq!((site.rows("new.rows"), site.rows("bare")), ("(5)".into(), "()".into()));
}
