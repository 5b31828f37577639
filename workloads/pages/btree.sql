-- Keys that differ only at their end and are never compressed: eight to a page, so a few hundred make four levels.
create function wide_key(n int) returns text immutable return repeat('k', 900) || to_char(n, 'FM00000');
select format('create table %I (id int, key text)', name),
       format('alter table %I alter key set storage plain', name),
       format('create index on %I (key)', name)
from unnest('{btree_deep, btree_thinned, btree_regrown}'::text[]) name \gexec
insert into btree_thinned select g, wide_key(g) from generate_series(1, 300) g;
-- backup
insert into btree_deep select g, wide_key(g) from generate_series(1, 300) g order by random();

-- Whole branches go.
delete from btree_thinned where id between 20 and 250;
vacuum btree_thinned;

-- All but the last leaf goes, which lowers the fast root. Inserts raise it again, on reused pages.
insert into btree_regrown select g, wide_key(g) from generate_series(1, 200) g;
delete from btree_regrown where id < 200;
vacuum btree_regrown;
select pg_current_xact_id();
select pg_current_xact_id();
vacuum btree_regrown;
insert into btree_regrown select g, wide_key(g) from generate_series(201, 260) g;

-- Posting lists: made, thinned by vacuum, and split by rows that land in the holes.
select format('create table %I (id int, key int)', name),
       format('create index on %I (key)', name),
       format('insert into %I select g, case when g %% 2 = 0 then g %% 7 else g / 6 end from generate_series(1, 6000) g', name)
from unnest('{btree_merged, btree_vacuumed, btree_refilled}'::text[]) name \gexec
delete from btree_vacuumed where id % 5 < 3;
vacuum btree_vacuumed;
delete from btree_refilled where id % 2 = 1;
vacuum btree_refilled;
insert into btree_refilled select g, (random() * 6)::int from generate_series(1, 3000) g;

-- Updates of another column fill leaves with versions, which inserts delete rather than split.
create table btree_churn (id int primary key, key int, n int);
create index on btree_churn (key);
create index on btree_churn (n);
insert into btree_churn select g, g / 4, 0 from generate_series(1, 1000) g;
select 'update btree_churn set n = n + 1 where random() < 0.4' from generate_series(1, 8) \gexec

-- Vacuum takes one, two or many items off a page in different ways.
create table btree_sparse (id int primary key);
insert into btree_sparse select generate_series(1, 1500);
delete from btree_sparse where id in (10, 500, 510, 900, 910, 920);
vacuum (index_cleanup on) btree_sparse;
