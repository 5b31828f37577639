-- Old rows and old keys ride along in updates and deletes.
create table logical_key (id int primary key, note text);
create table logical_row (id int, note text);
alter table logical_row replica identity full;
insert into logical_key select g, md5(g::text) from generate_series(1, 300) g;
insert into logical_row table logical_key;
update logical_key set id = -id where id % 3 = 0;
update logical_row set note = 'changed' where id % 3 = 0;
delete from logical_key where id % 5 = 0;
delete from logical_row where id % 5 = 0;

create table logical_truncated as table logical_key;
truncate logical_truncated;

-- Rewriting a catalog that a slot may still have to read logs where its tuples went.
select from pg_create_logical_replication_slot('reader', 'pgoutput');
create table logical_catalog (id int) with (user_catalog_table);
insert into logical_catalog select generate_series(1, 1500);
delete from logical_catalog where id % 2 = 0;
vacuum full logical_catalog;
vacuum freeze logical_catalog;
select pg_drop_replication_slot('reader');
