create role clerk; create role owner; create role everyone;
create schema shop;
create table shop.customer (id int primary key);
insert into shop.customer select generate_series(1, 9);
create function shop.refuse() returns trigger language plpgsql as $$ begin raise 'the trigger fired'; end $$;

create table shop.orders (
    id bigint generated always as identity (start 100 increment 2), number serial, gone int,
    region int not null check (region < 100), customer int references shop.customer,
    note text collate "C" default 'it''s', amount numeric(9, 2), doubled numeric generated always as (amount * 2) stored,
    constraint orders_key primary key (region, id), unique (region, number) deferrable
) partition by range (region);
alter table shop.orders drop gone;
create table shop.orders_low partition of shop.orders for values from (0) to (5) with (fillfactor = 70, toast.autovacuum_enabled = off);
create table shop.rest partition of shop.orders default partition by list (region);
create table shop.rest_all partition of shop.rest default;
create index by_note on shop.orders (lower(note) desc) include (amount) where amount > 0 and region < 0;
create unique index on shop.orders_low (id);
alter table shop.orders_low add exclude using gist (int4range(number, number + 1) with &&), alter note set storage external,
    alter amount set statistics 7, replica identity using index orders_low_id_idx, cluster on orders_low_id_idx;
insert into shop.orders (region, customer, note, amount)
select g % 10, 1 + g % 9, case when g % 50 = 0 then (select string_agg(md5(n::text || g), '') from generate_series(1, 400) n) end, g
from generate_series(1, 500) g;
alter table shop.orders_low add constraint small check (amount < 5) not valid;
create table shop.line (region int, id bigint, constraint of_order foreign key (region, id) references shop.orders);
insert into shop.line select region, id from shop.orders;

create trigger guard before insert on shop.orders for each row when (new.amount > 0) execute function shop.refuse();
alter table shop.rest_all disable trigger guard;
alter table shop.orders enable row level security, owner to owner;
create policy own on shop.orders as restrictive for update to clerk using (customer = 1) with check (amount > 0);
create statistics shop.correlated on region, customer from shop.orders;
grant select, update (note) on shop.orders to clerk with grant option;
grant usage on shop.orders_number_seq to public;
comment on table shop.orders is 'it''s all'; comment on column shop.orders.note is E'two\nlines';

create table shop.base (n int check (n > 0)); create table shop.heir (m int) inherits (shop.base);
create rule ignore as on delete to shop.base do instead nothing;
insert into shop.base values (1); insert into shop.heir values (2, 3);
create view shop.recent as select id from shop.orders;
alter default privileges grant select on tables to everyone;
