-- The changed rows are loaded into a table pgreel_rows_N for each table. There, n numbers the change, and side is
--   'old'   for a row as it was before the transaction,
--   'new'   for a row as the transaction left it,
--   'seen'  for a row that a table without a key had after the transaction, changed or not.

create temporary table pgreel_table (tab int, relation regclass, source text, stage text) on commit drop;
-- The transaction and its subtransactions.
create temporary table pgreel_xid (id xid) on commit drop;
create temporary table pgreel_column (tab int, place int, name name, equals text, roles text[]) on commit drop;

-- Fills in a pattern for each column that has a role: %1$I is its name, %2$s its name in the stage, %3$s its "=".
create or replace function pg_temp.pgreel_list(number int, role text, pattern text, separator text = ', ')
returns text language sql as $$
    select coalesce(string_agg(format(pattern, name, 'c' || place, equals), separator order by place), '')
    from pgreel_column where tab = number and role = any(roles)
$$;

-- A table for a FROM list: with its partitions, and without the tables that inherit from it.
create or replace function pg_temp.pgreel_source(relation regclass) returns text language sql as $$
    select case relkind when 'p' then '' else 'only ' end || relation::text from pg_class where oid = relation
$$;

create or replace procedure pg_temp.pgreel_check_server(system_id numeric, database_oid oid, database_name bytea)
language plpgsql as $$
begin
    if (select (system_identifier - system_id) % 18446744073709551616 <> 0 from pg_control_system()) then
        raise 'this script is for cluster %, and psql is connected to another', system_id
            using hint = 'Give psql the host and the port of the server on which the transaction ran.';
    end if;
    if not exists (
        select from pg_database where datname = current_database()
        and (oid = database_oid or namesend(datname) = database_name)
    ) then
        raise 'this script is for database "%", and psql is connected to "%"',
            coalesce((select datname::text from pg_database where oid = database_oid), encode(database_name, 'escape')),
            current_database()
            using hint = 'Name the database with psql -d.';
    end if;
    if not has_parameter_privilege('session_replication_role', 'set') then
        raise 'role "%" may not keep triggers and cascades from firing again', current_user
            using hint = 'Run psql as a superuser, or GRANT SET ON PARAMETER session_replication_role to the owner of the tables.';
    end if;
end $$;

-- Whether the commit is in this server's past. A role that may not read the server's history goes by the archive's.
create or replace procedure pg_temp.pgreel_check_history(written_on bigint, commit_lsn pg_lsn, heirs bigint[])
language plpgsql as $$
declare
    present text = left(pg_walfile_name(pg_current_wal_lsn()), 8);
    timeline bigint = ('x' || present)::bit(32)::bigint;
    has_commit bool = timeline = any(heirs);
    history text;
begin
    if timeline <> written_on and has_function_privilege('pg_read_binary_file(text, bigint, bigint, bool)', 'execute') then
        history = encode(pg_read_binary_file(format('pg_wal/%s.history', present), 0, 1 << 24, true), 'escape');
    end if;
    if history is not null then
        -- Each line names a timeline, and where it was left.
        select bool_or(parent = written_on) and bool_and(fork > commit_lsn) into has_commit
        from regexp_matches(history, '^([0-9]+)[[:space:]]+([0-9A-F]+/[0-9A-F]+)', 'gn') line,
            lateral (select line[1]::bigint, line[2]::pg_lsn) fields (parent, fork)
        where parent >= written_on;
    end if;
    if has_commit is not true or pg_current_wal_insert_lsn() <= commit_lsn then
        raise 'the transaction is not in the past of this server, so there is nothing to undo'
            using detail = format('It committed on timeline %s at %s, and the server is on timeline %s.', written_on, commit_lsn, timeline),
                hint = 'Was the server restored to an earlier point? Only a superuser can tell for a timeline that is not archived.';
    end if;
end $$;

create or replace procedure pg_temp.pgreel_stage(
    number int, database_oid oid, table_oid oid, schema_name text, table_name text,
    names text[], types text[], operators text[]
) language plpgsql as $$
declare
    old_name text = format('%I.%I', schema_name, table_name);
    by_name regclass = to_regclass(old_name);
    by_oid regclass = (
        select c.oid from pg_class c, pg_database d
        where c.oid = table_oid and d.oid = database_oid and datname = current_database());
    live regclass = coalesce(by_oid, by_name);
    lost text;
begin
    if live is null then
        raise 'table % does not exist any more', old_name using hint = 'pgreel extract gives it as it was.';
    elsif by_oid <> by_name then
        raise 'table % has been renamed to %, and another table has its name', old_name, by_oid
            using hint = 'pgreel extract --as loads the table as it was beside the two.';
    elsif (select relkind not in ('r', 'p') from pg_class where oid = live) then
        raise '% is not a table, so its rows cannot be written', live
            using hint = 'pgreel extract --as loads its rows as they were into a table.';
    end if;

    select string_agg(format('%I %s', name, type), ', ') into lost from unnest(names, types) old (name, type)
    where not exists (
        select from pg_attribute
        where attrelid = live and attname = name and not attisdropped and format_type(atttypid, atttypmod) = type);
    if lost is not null then
        raise 'table % has been altered since the transaction', live
            using detail = format('It no longer has: %s.', lost),
                hint = 'pgreel extract --as loads the table as it was beside this one.';
    end if;

    insert into pgreel_table values (number, live, pg_temp.pgreel_source(live), 'pgreel_rows_' || number);
    insert into pgreel_column
    select number, row_number() over (order by place, attnum), attname, operators[place], array[
        'all',
        case when operators[place] <> '' then 'key' end,
        case when place is null then 'added' end,
        case when attgenerated = '' then 'written' end,
        case when attgenerated = '' and place is not null then 'compared' end,
        case when attidentity = 'a' and place is not null then 'identity' end,
        case when attgenerated = '' and attidentity <> 'a' and place is not null then 'updated' end]
    from pg_attribute, array_position(names, attname::text) place
    where attrelid = live and attnum > 0 and not attisdropped;
    execute format(
        'create temporary table pgreel_rows_%s on commit drop as
         select 0::bigint n, null::text side, false is_update %s from only %s t with no data',
        number, pg_temp.pgreel_list(number, 'all', ', t.%1$I as %2$s', ''), live);
end $$;
