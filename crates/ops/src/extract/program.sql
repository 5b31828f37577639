create or replace procedure pg_temp.pgreel_check_database(name bytea) language plpgsql as $$
begin
    if convert_to(current_database()::text, 'SQL_ASCII') <> name then
        raise 'these tables were found in database "%", and psql is connected to "%"',
            encode(name, 'escape'), current_database()
            using hint = 'With pgreel extract --database NAME, the tables of that database load into any other.';
    end if;
end $$;

create or replace procedure pg_temp.pgreel_make_room(schema_name text, name text) language plpgsql as $$
begin
    if not exists (select from pg_namespace where nspname = schema_name) then
        execute format('create schema %I', schema_name);
    elsif to_regclass(name) is not null then
        raise '% exists already in database "%"', to_regclass(name), current_database()
            using hint = 'Nothing was changed. pgreel extract --as NAME loads a table under another name.';
    end if;
end $$;

-- Default privileges could open a table to roles that could not read the original.
create or replace procedure pg_temp.pgreel_close(relation regclass) language plpgsql as $$
declare
    role text;
begin
    for role in
        select distinct case grantee when 0 then 'public' else grantee::regrole::text end
        from pg_class, aclexplode(relacl) where oid = relation and grantee <> relowner
    loop
        execute format('revoke all on %s from %s', relation, role);
    end loop;
end $$;

-- Ties a table to one that is not part of this script, unless that has a constraint of this name already.
create or replace procedure pg_temp.pgreel_tie(other text, constraint_name text, statement text) language plpgsql as $$
begin
    if to_regclass(other) is null then
        raise warning 'there is no table %, so this is left out: %', other, statement;
    elsif not exists (select from pg_constraint where conrelid = to_regclass(other) and conname = constraint_name) then
        execute statement;
    end if;
end $$;

create or replace procedure pg_temp.pgreel_set_sequence(relation regclass, value bigint, is_called bool)
language sql as $$ select setval(relation, value, is_called) $$;

create or replace procedure pg_temp.pgreel_finish(names text[]) language plpgsql as $$
declare
    relation regclass;
    count bigint;
begin
    foreach relation in array names::regclass[] loop
        execute format('analyze %s', relation);
        execute format('select count(*) from %s', relation) into count;
        raise notice '%: loaded into database "%", rows: %', relation, current_database(), count;
    end loop;
end $$;
