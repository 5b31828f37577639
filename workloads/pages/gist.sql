create extension cube;
-- Keys of sixty dimensions, so that a few hundred make three levels.
create function wide_cube(n int) returns cube immutable
return (select cube(array_agg(n + d / 100.0)::float8[]) from generate_series(1, 60) d);
select format('create table %I (id int, key cube)', name), format('create index on %I using gist (key)', name)
from unnest('{gist_deep, gist_thinned, gist_regrown}'::text[]) name \gexec
insert into gist_thinned select g, wide_cube(g) from generate_series(1, 200) g;
-- backup
insert into gist_deep select g, wide_cube(g) from generate_series(1, 300) g order by random();

delete from gist_thinned where id between 30 and 150 or id % 9 = 0;
vacuum gist_thinned;

insert into gist_regrown select g, wide_cube(g) from generate_series(1, 100) g;
delete from gist_regrown where id < 90;
vacuum gist_regrown;
select pg_current_xact_id();
select pg_current_xact_id();
vacuum gist_regrown;
insert into gist_regrown select g, wide_cube(g) from generate_series(101, 400) g;

-- Keys of varying width, so that a downlink changes size where it lies.
create table gist_words (words tsvector);
create index on gist_words using gist (words tsvector_ops (siglen = 16));
insert into gist_words select array_to_tsvector(array[g::text, (g * 7)::text]) from generate_series(1, 1500) g;

-- A scan marks dead tuples, and an insert into the full page removes them.
create table gist_marked (id int, key point);
create index on gist_marked using gist (key);
insert into gist_marked select g, point(g, g) from generate_series(1, 400) g;
delete from gist_marked where id % 2 = 0;
set enable_seqscan = off;
set enable_bitmapscan = off;
select count(id) from gist_marked where key <@ box '(0, 0), (1000, 1000)';
insert into gist_marked select g, point(g, g) from generate_series(1, 400) g;
