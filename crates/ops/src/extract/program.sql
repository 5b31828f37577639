create or replace procedure pg_temp.pgreel_check_database(name bytea) language plpgsql as $$
begin
    if namesend(current_database()) <> name then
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
create or replace procedure pg_temp.pgreel_close(kind text, name text) language plpgsql as $$
declare
    acl aclitem[];
    role text;
begin
    if kind = 'function' then
        select coalesce(proacl, acldefault('f', proowner)) into acl from pg_proc where oid = name::regprocedure;
    else
        select relacl into acl from pg_class where oid = name::regclass;
    end if;
    for role in
        select distinct case grantee when 0 then 'public' else grantee::regrole::text end
        from aclexplode(acl) where grantee <> grantor
    loop
        execute format('revoke all on %s %s from %s', kind, name, role);
    end loop;
end $$;

-- What the tables are made from. A finder is a function that gives NULL for a name that does not exist.
create temporary table pgreel_need (kind text, name text, schema_name text, finder text, statements text) on commit drop;

-- Makes those that are missing. One may need another, or one of the tables, so it goes on while it gets anywhere.
create or replace procedure pg_temp.pgreel_provide(is_last_chance bool) language plpgsql as $$
declare
    it record;
    is_missing bool;
    has_made bool = true;
    failure text;
begin
    while has_made loop
        has_made = false;
        failure = null;
        for it in select ctid, * from pgreel_need loop
            begin
                if it.kind = 'extension' then
                    is_missing = not exists (select from pg_extension where quote_ident(extname) = it.name);
                else
                    execute format('select %s($1) is null', it.finder) into is_missing using it.name;
                end if;
                if is_missing then
                    call pg_temp.pgreel_make_room(it.schema_name, null);
                    execute it.statements;
                    raise notice '% % was missing, and is made too', it.kind, it.name;
                    has_made = true;
                end if;
                delete from pgreel_need where ctid = it.ctid;
            exception when undefined_object or undefined_function or undefined_table or invalid_schema_name then
                failure = format('%s %s is missing, and cannot be made: %s', it.kind, it.name, sqlerrm);
            end;
        end loop;
    end loop;
    if is_last_chance and failure is not null then
        raise '%', failure;
    end if;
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
