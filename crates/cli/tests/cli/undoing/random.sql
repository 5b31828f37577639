create type mood as enum ('sad', 'so''so', 'glad');
create type pair as (a int, b text);
create domain positive as numeric not null check (value > 0);
create function noise(n int) returns text language sql
    as $$ select string_agg(md5(random()::text), '') from generate_series(1, n) $$;
create function pick(variadic items anyarray) returns anyelement language sql
    as $$ select items[1 + floor(random() * cardinality(items))::int] $$;
create function awkward() returns text language sql
    as $$ select pick('', null, '\N', '\.', E'a\tb\nc\r\\', 'it''s "so"', '$' || '$', 'é漢😀', noise(1)) $$;

create table customer (
    id int primary key, email text unique, seat int unique deferrable, note text, gone int,
    ticket bigint generated always as identity, doubled int generated always as (id * 2) stored);
alter table customer drop gone;
create table orders (
    id bigint generated always as identity primary key,
    customer int references customer on update cascade on delete cascade,
    referrer int references customer on update cascade on delete set null,
    amount positive default 1, changed timestamptz);
create table audit (what text, id bigint);

create function audit() returns trigger language plpgsql
    as $$ begin insert into public.audit values (tg_op, coalesce(old.id, new.id)); return null; end $$;
create function stamp() returns trigger language plpgsql
    as $$ begin new.changed = clock_timestamp(); return new; end $$;
create trigger audit after insert or update or delete on orders for each row execute function audit();
create trigger stamp before insert or update on orders for each row execute function stamp();
alter table orders enable always trigger stamp;

create table sale (region int, id int, note text, primary key (region, id)) partition by range (region);
create table sale_low partition of sale for values from (0) to (3);
create table sale_high partition of sale default partition by hash (id);
create table sale_even partition of sale_high for values with (modulus 2, remainder 0);
create table sale_odd (note text, id int not null, region int not null);
alter table sale_high attach partition sale_odd for values with (modulus 2, remainder 1);
create table refund (
    region int, id int, foreign key (region, id) references sale on update cascade on delete cascade);

create table keyless (n int, note text, doc json);
create table heir (extra int default 7) inherits (keyless);

create table "Odd ""Types""" (
    "the key" text not null unique, f float8, r real, n numeric, m money, i interval, ts timestamptz, d date, b bytea,
    c char(5), bits bit(3), p point, j json, jb jsonb, list text[], grid int[], span int4range, e mood, pair pair,
    ip inet, words tsvector, class regclass);
create function odd() returns "Odd ""Types""" language sql as $$
    select noise(1), pick('NaN', '-0', '-Infinity', 1e-300::float8, random()), random()::real, pick(1.0, 1.00, 'NaN', null),
        pick(-1.5, 1e9)::money, pick(interval '-1 day +2 hours', '1 mon -1 sec', '24 hours', '1 day'),
        pick('infinity', now(), '0044-03-15 12:00 BC'), pick(date '2026-01-02', '-infinity'),
        pick('\x005c0aff'::bytea, ''), pick('a'::text, ' '), pick(b'101', null), point(random(), random()),
        pick('{"a": 1,  "a": 2}'::json, 'null'), pick('[1.0]'::jsonb, '[1.00]'), array[awkward(), 'NULL', null],
        pick('[0:1][2:2]={{1},{2}}'::text, '{}')::int[], pick('empty'::int4range, '[1,)'), pick('sad'::mood, 'so''so'),
        pick(row(null, null)::pair, null, row(1, awkward())::pair), '::1/64'::inet, 'a:1 b'::tsvector,
        pick('audit'::regclass, 'sale') $$;

-- Neither the past nor the script may depend on these.
alter database postgres set datestyle = 'SQL, DMY';
alter database postgres set intervalstyle = sql_standard;
alter database postgres set extra_float_digits = -3;
alter database postgres set timezone = 'Asia/Kathmandu';
alter database postgres set bytea_output = escape;
