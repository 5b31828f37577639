create database reborn oid 90001 strategy file_copy;
\c reborn
create table first_life as select generate_series(1, 1000) as n;
\c postgres

create table shrinks (n int primary key, pad text) with (autovacuum_enabled = off);
insert into shrinks select g, repeat('x', 200) from generate_series(1, 8000) g;
create table frozen (n int primary key) with (autovacuum_enabled = off);
insert into frozen select generate_series(1, 20000);
create table doomed as select generate_series(1, 5000) as n;
create unlogged table scratch_before (n serial primary key);
insert into scratch_before select generate_series(1, 1000);
create unlogged table becomes_logged as select generate_series(1, 1000) as n;
vacuum freeze shrinks, frozen;
-- backup

-- Bits of the visibility map are cleared by records that need not mention it.
delete from frozen where n % 2 = 0 and n < 10000;
select count(*) from (select from frozen where n between 15000 and 16000 for update) locked;

-- A table grows, is cut to less than the backup holds, and grows over the same blocks again.
insert into shrinks select g, repeat('y', 200) from generate_series(8001, 12000) g;
delete from shrinks where n > 3000;
vacuum shrinks;
insert into shrinks select g, 'z' from generate_series(3001, 6000) g;
create table emptied as select generate_series(1, 5000) as n;
delete from emptied;
vacuum emptied;
create extension pg_visibility;
vacuum freeze doomed;
select pg_truncate_visibility_map('doomed');
update doomed set n = -n;
create table map_cut as select generate_series(1, 5000) as n;
vacuum freeze map_cut;
select pg_truncate_visibility_map('map_cut');
drop table doomed;
begin;
create table never as select generate_series(1, 5000) as n;
rollback;

create unlogged table scratch_after (n serial primary key);
insert into scratch_after select generate_series(1, 1000);
alter table becomes_logged set logged;
create table there_and_back as select generate_series(1, 1000) as n;
alter table there_and_back set unlogged;
alter table there_and_back set logged;

-- A database returns under its old OID, as a copy of a template that changes just before and after.
drop database reborn;
create database mould;
\c mould
create table cast_in as select generate_series(1, 1000) as n;
\c postgres
create database reborn oid 90001 template mould strategy file_copy;
\c mould
delete from cast_in where n > 10;
\c postgres
create database second_copy template reborn strategy file_copy;
create database short_lived template second_copy strategy file_copy;
drop database short_lived;
drop database mould;

\set kept :out /spaces/kept
\set gone :out /spaces/gone
create tablespace kept location :'kept';
create tablespace gone location :'gone';
set allow_in_place_tablespaces = on;
create tablespace inside location '';
create table wanderer tablespace gone as select generate_series(1, 5000) as n;
alter table wanderer set tablespace inside;
create table settled tablespace kept as select generate_series(1, 5000) as n;

-- A move logs a copy and then a drop, which must not cancel the work that was copied.
\c reborn
update cast_in set n = n + 1;
\c postgres
alter database reborn set tablespace gone;
\c reborn
insert into cast_in values (0);
vacuum full pg_class;
\c postgres
alter database reborn set tablespace kept;
drop tablespace gone;
vacuum full pg_database;
\c reborn
insert into cast_in values (-1);
