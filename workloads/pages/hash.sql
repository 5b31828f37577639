create table hash_grown (key int);
create index on hash_grown using hash (key);
insert into hash_grown select generate_series(1, 1000);
-- backup
-- Buckets split, some of them with long chains.
insert into hash_grown select case when g % 2 = 0 then g % 6 else g end from generate_series(1, 7000) g;

-- Vacuum moves tuples towards the front of a chain and frees its pages. Each pattern of holes takes another path.
select format('create table %I (id int, key int)', name),
       format('create index on %I using hash (key) with (fillfactor = 100)', name),
       format('insert into %I select g, 0 from generate_series(1, 2100) g', name),
       format('delete from %I where %s', name, holes),
       format('vacuum (index_cleanup on) %I', name)
from (values ('hash_even', 'id % 3 = 0'), ('hash_front', 'id < 150 or id between 900 and 1000'),
             ('hash_tail', 'id > 407'), ('hash_far_tail', 'id > 900'), ('hash_reused', 'id % 4 > 0')) cases (name, holes) \gexec
insert into hash_reused select g, 0 from generate_series(1, 1000) g;

-- A scan marks dead tuples. An insert into the full page removes them, or else vacuum does.
set enable_seqscan = off;
set enable_bitmapscan = off;
select format('create table %I (id int, key int)', name),
       format('create index on %I using hash (key)', name),
       format('insert into %I select g, 0 from generate_series(1, 400) g', name),
       format('delete from %I where id %% 2 = 0', name),
       format('select count(id) from %I where key = 0', name)
from unnest('{hash_marked, hash_swept}'::text[]) name \gexec
insert into hash_marked select g, 0 from generate_series(1, 50) g;
vacuum hash_swept;

-- The expected number of rows decides the first buckets, by another rule from 512 on.
create table hash_presized as select 1 as key;
update pg_class set relpages = 1, reltuples = 25000 where relname = 'hash_presized';
create index on hash_presized using hash (key) with (fillfactor = 10);
