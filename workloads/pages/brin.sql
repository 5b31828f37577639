create function incompressible(len int) returns text immutable
return (select left(string_agg(md5(g::text), ''), len) from generate_series(1, len / 32 + 1) g);
-- backup
-- A few rows to a page, and a summary for each page.
create table brin_ranges (id int, key text, filler text default repeat(' ', 700)) with (fillfactor = 30);
create index brin_ranges_key on brin_ranges using brin (key) with (pages_per_range = 1);
insert into brin_ranges select g, 'm' || incompressible(100) from generate_series(1, 150) g;
select brin_summarize_new_values('brin_ranges_key');

-- Summaries grow: in place while their page has room, then onto other pages, old and fresh.
update brin_ranges set key = 'z' || incompressible(400) where id % 2 = 0;
update brin_ranges set key = 'a' where id % 10 = 0;

select brin_desummarize_range('brin_ranges_key', block) from generate_series(0, 70, 3) block;
select brin_summarize_range('brin_ranges_key', block) from generate_series(0, 70, 12) block;
