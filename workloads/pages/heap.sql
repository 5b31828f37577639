-- Frozen tables, so that each change has bits to clear in the visibility map.
select format('create table %I with (fillfactor = 60) as
               select g as id, 0 as n, md5(g::text) as note from generate_series(1, 500) g', name),
       format('vacuum freeze %I', name)
from unnest('{heap_insert, heap_copy, heap_delete, heap_update, heap_move, heap_lock}'::text[]) name \gexec
alter table heap_lock add primary key (id);
create table heap_fill as select g as id, md5(g::text) as note from generate_series(1, 600) g;
delete from heap_fill where id between 300 and 500;
vacuum freeze heap_fill;
-- backup
insert into heap_insert select g, null, repeat('x', g % 40) from generate_series(501, 900) g;
delete from heap_delete where id % 7 = 0;

-- Multi-inserts, of odd and even lengths, onto old pages, fresh pages and frozen pages.
copy (select g, nullif(g % 5, 0), repeat('y', g % 11) from generate_series(1, 1500) g) to stdout \g heap_rows
\copy heap_copy from 'heap_rows'
begin;
create table heap_copy_freeze (like heap_copy);
\copy heap_copy_freeze from 'heap_rows' with (freeze)
commit;

-- New versions that share a prefix, a suffix, both or nothing with the old, on the same page.
update heap_update set note = 'short' where id % 20 = 0;
update heap_update set id = -id where id % 20 = 1;
update heap_update set n = 1 where id % 20 = 2;
update heap_update set id = -id, note = null where id % 20 = 3;
update heap_update set n = null where id % 20 = 4;
-- And on other pages, both all-visible and fresh.
update heap_fill set note = 'moved' where id < 100;
update heap_move set note = repeat('z', 1500) where id < 40;

-- Prepared transactions stand in for other sessions.
begin;
select from heap_lock where id < 20 for share;
update heap_lock set n = 1 where id between 200 and 210;
prepare transaction 'first';
begin;
select from heap_lock where id < 10 for share;
select from heap_lock where id between 200 and 205 for key share;
select from heap_lock where id between 300 and 310 for update;
select from heap_lock where id between 400 and 410 for no key update;
prepare transaction 'second';
commit prepared 'first';
-- A page keeps its oldest prunable xid, which here arrives second.
begin;
select pg_current_xact_id();
savepoint later;
delete from heap_lock where id = 100;
release later;
delete from heap_lock where id = 101;
commit;
commit prepared 'second';

-- Upserts. The first index's expression slips in a rival row, so that a speculative insertion is taken back.
create table heap_upsert (id int, n int);
create function heap_rival(id int) returns int language plpgsql as $$
begin
    if current_setting('pages.rival', true) = 'on' then
        perform set_config('pages.rival', 'off', false);
        insert into public.heap_upsert values (id, -1);
    end if;
    return id;
end $$;
create function heap_rival_key(id int) returns int immutable language plpgsql as 'begin return public.heap_rival(id); end';
create index on heap_upsert (heap_rival_key(id));
create unique index on heap_upsert (id);
insert into heap_upsert select g, 0 from generate_series(1, 50) g on conflict (id) do nothing;
insert into heap_upsert select g, 0 from generate_series(40, 60) g on conflict (id) do update set n = 1;
set pages.rival = on;
insert into heap_upsert values (100, 0) on conflict (id) do nothing;

create table heap_parts (id int) partition by range (id);
create table heap_low partition of heap_parts for values from (0) to (100);
create table heap_high partition of heap_parts for values from (100) to (200);
insert into heap_parts select generate_series(0, 99);
update heap_parts set id = id + 100 where id % 3 = 0;

create table heap_toast as select g as id, string_agg(md5((g * h)::text), '') as body
from generate_series(1, 5) g, generate_series(1, 300) h group by g;
update heap_toast set body = body || 'x' where id < 3;

-- Pruning by readers, then each further step of a row's end.
select format('create table %I (id int primary key, n int, note text) with (fillfactor = 80)', name),
       format('insert into %I select g, 0, repeat(''p'', g %% 50) from generate_series(1, 600) g', name),
       format('update %I set n = 1 where id %% 3 = 0', name),
       format('delete from %I where id %% 10 = 1 or id between 100 and 350', name),
       format('update %I set n = 2 where id %% 2 = 0', name),
       format('update %I set n = 3 where id %% 4 = 0', name),
       format('select count(note) from %I', name)
from unnest('{heap_prune, heap_vacuum, heap_freeze, heap_refill}'::text[]) name \gexec
vacuum (index_cleanup on) heap_vacuum, heap_refill;
select from heap_freeze where id % 5 = 0 for share;
vacuum (freeze, index_cleanup on) heap_freeze;
insert into heap_refill select g, 0, 'again' from generate_series(1001, 1200) g;
copy (select generate_series(2001, 2200)) to stdout \g heap_ids
\copy heap_refill (id) from 'heap_ids'

-- Without an index, pruning frees line pointers at once. Then the file shrinks, and grows again.
create table heap_shrink as select g as id, md5(g::text) as note from generate_series(1, 2000) g;
vacuum heap_shrink;
delete from heap_shrink where id > 700 or id % 2 = 0;
vacuum heap_shrink;
vacuum freeze heap_shrink;
insert into heap_shrink select g, 'again' from generate_series(1, 1000) g;
