create extension bloom;
create table bloom_rows (a int, b int);
create index on bloom_rows using bloom (a, b);
insert into bloom_rows select g, g % 10 from generate_series(1, 300) g;
create table hinted as select generate_series(1, 1000) as id;
-- backup
-- The bloom extension writes generic records.
insert into bloom_rows select g, g % 10 from generate_series(301, 1500) g;
delete from bloom_rows where a % 3 = 0;
vacuum bloom_rows;
insert into bloom_rows select g, 0 from generate_series(1, 100) g;

create sequence counter;
select count(nextval('counter')) from generate_series(1, 100);
create sequence restarted;
select setval('restarted', 1000);

-- With checksums, the first hint bit on a page logs an image.
select count(*) from hinted;

-- An unlogged relation logs only its init fork.
create unlogged table scratch (id serial primary key, tags int[], place point);
create index on scratch using hash (id);
create index on scratch using brin (id);
create index on scratch using gin (tags);
create index on scratch using gist (place);
create index on scratch using spgist (place);
create index on scratch using bloom (id);

-- From 19 on, a logical slot turns decoding on without a restart.
select pg_create_logical_replication_slot('reader', 'pgoutput') from pg_settings where name = 'effective_wal_level';
select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = 'reader';
