-- Puts all rows back. If that meets conflicts, it returns them and has changed nothing.
create or replace function pg_temp.pgreel_attempt() returns setof pgreel_conflict language plpgsql as $$
begin
    return query select c.* from pgreel_table t, pg_temp.pgreel_apply(t) c;
    if not found then
        return query select c.* from pgreel_table t, pg_temp.pgreel_orphans(t) c;
    end if;
    if found then
        raise sqlstate 'UR001';
    end if;
exception when sqlstate 'UR001' then
end $$;

-- In the role of a replica, no ordinary trigger or rule fires. This also turns off those that are made to fire there,
-- and turns on those that check a deferrable constraint. It returns the statements that take this back.
create or replace function pg_temp.pgreel_silence_triggers() returns setof text language plpgsql as $$
declare
    it record;
begin
    set local session_replication_role = replica;
    for it in
        with tree (oid) as (
            select relation::oid from pgreel_table union select relid from pgreel_table, pg_partition_tree(relation))
        select tgrelid::regclass as relation, format('trigger %I', tgname) as name, tgenabled as state, checks
        from tree join pg_trigger on tgrelid = tree.oid, lateral (select tgfoid = 'unique_key_recheck'::regproc) c (checks)
        where case when checks then tgenabled = 'O' else tgenabled in ('A', 'R') end
        union all
        select ev_class, format('rule %I', rulename), ev_enabled, false
        from tree join pg_rewrite on ev_class = tree.oid where ev_enabled in ('A', 'R')
    loop
        execute format('alter table only %s %s %s',
            it.relation, case when it.checks then 'enable always' else 'disable' end, it.name);
        return next format('alter table only %s enable %s %s',
            it.relation, case it.state when 'A' then 'always' when 'R' then 'replica' end, it.name);
    end loop;
end $$;

create or replace procedure pg_temp.pgreel_undo(xid bigint, skip_conflicts bool) language plpgsql as $$
declare
    switches text[] = array(select pg_temp.pgreel_silence_triggers());
    t pgreel_table;
    line text;
    first_lines text[] = '{}';
    conflicts bigint = 0;
    counts record;
begin
    for t in select * from pgreel_table order by tab loop
        call pg_temp.pgreel_match(t);
    end loop;
    -- Skipping one row may stand in the way of another.
    loop
        for line in select * from pg_temp.pgreel_set_aside() loop
            conflicts = conflicts + 1;
            if skip_conflicts then
                raise warning 'skipped %', line;
            elsif conflicts <= 20 then
                first_lines = first_lines || line;
            end if;
        end loop;
        if conflicts > 0 and not skip_conflicts then
            raise 'transaction % was not undone, because later work is in the way of % of its rows', xid, conflicts
                using detail = array_to_string(first_lines || case when conflicts > 20 then '...' end, E'\n'),
                    hint = 'Nothing was changed. If it has not been undone already, pgreel undo --skip-conflicts puts the other rows back.';
        end if;
        insert into pgreel_conflict select * from pg_temp.pgreel_attempt();
        exit when not found;
    end loop;
    foreach line in array switches loop
        execute line;
    end loop;

    for t in select * from pgreel_table order by tab loop
        execute format($sql$
            select count(*) filter (where side = 'old' and is_update) as updated,
                count(*) filter (where side = 'old' and not is_update) as inserted,
                count(*) filter (where side = 'new' and not is_update) as deleted
            from %s$sql$, t.stage) into counts;
        raise notice '%: % changed back, % put back, % removed', t.relation, counts.updated, counts.inserted, counts.deleted;
    end loop;
    if conflicts > 0 then
        raise warning 'later work is in the way of % of the rows of transaction %, and those were skipped', conflicts, xid;
    end if;
end $$;
