-- The live row that each 'new' row stands for. It is locked, so it stays at its place.
create temporary table pgreel_match (tab int, n bigint, relation oid, place tid) on commit drop;
-- The changes that cannot be undone.
create temporary table pgreel_conflict (tab int, n bigint, reason text) on commit drop;

-- Finds and locks the live rows, and notes those that are not as the transaction left them.
create or replace procedure pg_temp.pgreel_match(t pgreel_table) language plpgsql as $$
declare
    same_key text = pg_temp.pgreel_list(t.tab, 'key', 't.%1$I %3$s s.%2$s', ' and ');
    live_text text = format('row(%s)::text', pg_temp.pgreel_list(t.tab, 'compared', 't.%1$I'));
    staged_text text = format('row(%s)::text', pg_temp.pgreel_list(t.tab, 'compared', 's.%2$s'));
    fill text = pg_temp.pgreel_list(t.tab, 'added', '%2$s = t.%1$I');
begin
    execute format('create index on %1$s (n); analyze %1$s', t.stage);
    if same_key <> '' then
        execute format($sql$
            insert into pgreel_match select distinct on (n) $1, * from (
                select s.n, t.tableoid, t.ctid from %s s join %s t on %s
                where s.side = 'new' and %s = %s for no key update of t) locked
            $sql$, t.stage, t.source, same_key, live_text, staged_text) using t.tab;
        analyze pgreel_match;
        execute format($sql$
            insert into pgreel_conflict
            select $1, s.n, case when exists (select from %2$s t where %3$s)
                then 'has changed since' else 'has been deleted since, or has another key' end
            from %1$s s
            where s.side = 'new' and not exists (select from pgreel_match m where m.tab = $1 and m.n = s.n)
            union all
            select $1, s.n, 'exists again' from %1$s s join %2$s t on %3$s
            where s.side = 'old' and not s.is_update and not exists (
                select from pgreel_match m where m.tab = $1 and m.relation = t.tableoid and m.place = t.ctid)
            $sql$, t.stage, t.source, same_key) using t.tab;
    else
        -- Of equal rows, only those that the transaction wrote are taken. Their number must be what it was after it.
        execute format($sql$
            with staged as (select s.n, s.side, %3$s as line from %1$s s),
            live as materialized (
                select t.tableoid as relation, t.ctid as place, t.xmin in (table pgreel_xid) as is_own, %4$s as line
                from %2$s t
                where %4$s in (select line from staged where side <> 'seen') for no key update of t),
            balance as (
                select line, sum(sign) as surplus
                from (select line, 1 from live union all select line, -1 from staged where side = 'seen') l (line, sign)
                group by line),
            matched as (
                insert into pgreel_match select $1, n, relation, place
                from (select *, row_number() over (partition by line) nth from staged where side = 'new') s
                join (select *, row_number() over (partition by line) nth from live where is_own) l using (line, nth)
                returning n)
            insert into pgreel_conflict
            select $1, n, case side when 'new' then 'has been changed or deleted since' else 'exists again' end
            from staged left join balance using (line)
            where side = 'new' and (coalesce(surplus, -1) < 0 or n in (
                    select n from staged where side = 'new' except table matched))
                or side = 'old' and surplus > 0
            $sql$, t.stage, t.source, staged_text, live_text) using t.tab;
        execute format($sql$delete from %s where side = 'seen'$sql$, t.stage);
        analyze pgreel_match;
    end if;

    -- Columns that were added since keep their values.
    if fill <> '' then
        execute format(
            'update %s s set %s from pgreel_match m, %s t
             where m.tab = $1 and m.n = s.n and t.tableoid = m.relation and t.ctid = m.place',
            t.stage, fill, t.source) using t.tab;
    end if;
end $$;

-- Takes the conflicts out of the stages, and describes each.
create or replace function pg_temp.pgreel_set_aside() returns setof text language plpgsql as $$
declare
    t pgreel_table;
    names text;
begin
    for t in select * from pgreel_table where tab in (select tab from pgreel_conflict) order by tab loop
        names = pg_temp.pgreel_list(t.tab, 'key', '%1$I');
        return query execute format($sql$
            with gone as (
                delete from %s s using pgreel_conflict c where c.tab = $1 and c.n = s.n
                returning s.n, s.side, c.reason, left(row(%s)::text, 200) as label)
            select distinct on (n) format('%%s: row %%s%%s %%s', $2, $3, label, reason) from gone order by n, side
            $sql$, t.stage, pg_temp.pgreel_list(t.tab, case names when '' then 'compared' else 'key' end, 's.%2$s'))
            using t.tab, t.relation, '(' || nullif(names, '') || ')=';
    end loop;
    delete from pgreel_conflict;
end $$;
