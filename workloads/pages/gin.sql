create table gin_direct (id int, tags int[]);
create index on gin_direct using gin (tags) with (fastupdate = off);
insert into gin_direct select g, array[g % 2, 100 + g % 50] from generate_series(1, 1000) g;
-- backup
-- One row at a time: entries grow until their rows move to a tree of their own.
insert into gin_direct select g, array[0, 100 + g % 50] from generate_series(1001, 4000) g;

-- Wide entries, so that inner pages split too.
create table gin_wide (tags text[]);
create index on gin_wide using gin (tags) with (fastupdate = off);
insert into gin_wide select array[string_agg(md5((g * 100 + h)::text), '')]
from generate_series(1, 150) g, generate_series(1, 25) h group by g;

-- A tree of several leaves. Vacuum deletes some and thins others, and new rows land in the middle of segments.
create table gin_tree (id int, tags int[]);
create index gin_tree_tags on gin_tree using gin (tags);
copy (select g, '{1}' from generate_series(1, 30000) g) to stdout \g gin_rows
\copy gin_tree from 'gin_rows'
select gin_clean_pending_list('gin_tree_tags');
delete from gin_tree where id between 7000 and 22000 or id < 3000 and id % 3 = 0;
vacuum gin_tree;
insert into gin_tree select g, '{1}' from generate_series(1, 2000) g;
select gin_clean_pending_list('gin_tree_tags');

-- A pending list that stays, with rows that need several pages.
create table gin_pending (tags int[]);
create index on gin_pending using gin (tags);
insert into gin_pending select array[g, g + 1, g + 2] from generate_series(1, 400) g;
insert into gin_pending select array_agg(g) from generate_series(1, 1200) g;
insert into gin_pending values ('{1}'), (null), ('{}');

create table gin_vacuumed (id int, tags int[]);
create index on gin_vacuumed using gin (tags) with (fastupdate = off);
insert into gin_vacuumed select g, array[g % 100] from generate_series(1, 500) g;
delete from gin_vacuumed where id % 3 = 0;
vacuum gin_vacuumed;
