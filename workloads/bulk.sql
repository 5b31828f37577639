-- A warehouse night: COPY, index builds, a wide update, and a staging table that is dropped again.
copy (select g, timestamptz '2026-01-01' + g * interval '0.7 s', (random() * 1e5)::int,
             round((random() * 500)::numeric, 2), (array['web', 'store', 'phone'])[1 + g % 3],
             substr(md5(g::text), 1, 12)
      from generate_series(1, 4000000 / 100 * :size) g) to stdout \g rows
create table staging (id bigint, at timestamptz, customer int, amount numeric, channel text, ref text);
\copy staging from 'rows'
create table sale as select * from staging;
drop table staging;
alter table sale add primary key (id);
create index on sale (customer, at);
create index on sale using brin (at);
update sale set amount = amount * 1.1 where channel = 'phone';
vacuum freeze sale;
