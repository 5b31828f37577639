create table spgist_points (id int, key point);
create index on spgist_points using spgist (key);
insert into spgist_points select g, point(g % 37, g % 101) from generate_series(1, 500) g;
-- backup
-- Chains move and split, in the tree of nulls too.
insert into spgist_points select g, case when g % 4 > 0 then point(random(), random()) end from generate_series(1, 4000) g;

-- In a radix tree, new words add nodes to inner tuples and split their prefixes. Long prefixes fill the inner
-- pages, so that a tuple that grows has to move.
create table spgist_words (key text);
create index on spgist_words using spgist (key);
insert into spgist_words
select chr(97 + g % 12) || repeat('-', 700) || chr(97 + g / 12 % 3) || repeat('=', 600) || md5(g::text) || repeat('.', 600)
from generate_series(1, 600) g;
insert into spgist_words
select chr(97 + g % 12) || repeat('-', 700) || chr(97 + g / 12 % 3) || repeat('=', 600) || chr(35 + g / 36)
from generate_series(1, 1500) g;
insert into spgist_words select chr(97 + g % 12) || repeat('-', 700) || chr(35 + g / 12) from generate_series(1, 600) g;
insert into spgist_words select chr(97 + g % 12) || repeat('-', (random() * 700)::int) || '!' from generate_series(1, 300) g;

-- Vacuum leaves stubs, a later one clears them away, and inserts take their places.
select format('create table %I (id int, key point)', name),
       format('create index on %I using spgist (key)', name),
       format('insert into %I select g, point(random(), random()) from generate_series(1, 2000) g', name),
       format('delete from %I where id %% 3 = 0 or key[0] < 0.4', name),
       format('vacuum %I', name)
from unnest('{spgist_vacuumed, spgist_refilled}'::text[]) name \gexec
select pg_current_xact_id();
vacuum spgist_refilled;
insert into spgist_refilled select g, point(random(), random()) from generate_series(1, 2500) g;

create table spgist_root (id int, key point);
create index on spgist_root using spgist (key);
insert into spgist_root select g, point(g, g) from generate_series(1, 50) g;
delete from spgist_root where id % 3 = 0;
vacuum spgist_root;
