-- What a restore can stop in the middle of: splits, drops, unlogged tables, multixacts and copies of a database.
create table item (n int primary key, note text) with (autovacuum_enabled = off);
create index on item (note);
insert into item select g, md5(g::text) from generate_series(1, 2000) g;
create unlogged table old_scratch (n int primary key, place point);
create index on old_scratch using gist (place);
insert into old_scratch select g, point(g, g) from generate_series(1, 500) g;
-- backup
create unlogged table new_scratch (n serial primary key, note text);
insert into new_scratch (note) select md5(g::text) from generate_series(1, 500) g;

-- Its last subtransaction writes no WAL.
begin;
update item set note = 'prepared' where n = 1;
savepoint s;
insert into new_scratch (note) values ('prepared');
prepare transaction 'open for a while';
insert into item select g, md5(g::text) from generate_series(2001, 14000) g;
commit prepared 'open for a while';

do $$ begin
  for round in 1..6 loop
    execute format('create table victim%s as select * from item where n < 300', round);
    execute format('create unlogged table scratch%s (n int primary key)', round);
    commit;
    perform from item where n between 100 * round and 100 * round + 20 for key share;
    begin
      update item set note = note || round where n between 100 * round and 100 * round + 20;
    exception when raise_exception then end;
    commit;
    execute format('drop table victim%s', round);
    commit;
  end loop;
end $$;
select pg_switch_wal();

create database copied template template0 strategy file_copy;
truncate old_scratch;
alter table scratch1 set logged;
checkpoint;
delete from item where n > 9000;
vacuum item;
select pg_switch_wal();
insert into item select g, md5(g::text) from generate_series(20001, 32000) g;
drop database copied;
