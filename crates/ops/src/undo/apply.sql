-- Writes to a live table. The functions of its checks, indexes and generated columns count on the path that the
-- application has. The statement must call nothing but operators that match exactly.
create or replace procedure pg_temp.pgreel_write(statement text, tab int = null)
language plpgsql set search_path from current as $$
begin
    set local search_path to default;
    execute statement using tab;
end $$;

-- Inserts the rows of some changes, and returns those that break a constraint. Halving finds them without spending a
-- transaction id on every row.
create or replace function pg_temp.pgreel_insert(tab int, statement text, first bigint, last bigint)
returns setof pgreel_conflict language plpgsql as $$
declare
    detail text;
begin
    call pg_temp.pgreel_write(format('%s and n between %s and %s', statement, first, last));
exception when integrity_constraint_violation then
    if first < last then
        return query select * from pg_temp.pgreel_insert(tab, statement, first, (first + last) / 2);
        return query select * from pg_temp.pgreel_insert(tab, statement, (first + last) / 2 + 1, last);
    else
        get stacked diagnostics detail = pg_exception_detail;
        return next row(tab, first, concat_ws('. ', 'cannot be put back: ' || sqlerrm, nullif(detail, '')))::pgreel_conflict;
    end if;
end $$;

-- Puts one table's rows back. Returns those that break a constraint, and is then to be rolled back.
create or replace function pg_temp.pgreel_apply(t pgreel_table) returns setof pgreel_conflict language plpgsql as $$
declare
    is_matched text = $sql$s.side = 'new' and m.tab = $1 and m.n = s.n and t.tableoid = m.relation and t.ctid = m.place$sql$
        || pg_temp.pgreel_list(t.tab, 'key', ' and t.%1$I %3$s s.%2$s', '');
    remove text = format('delete from %s t using %s s, pgreel_match m where %s', t.source, t.stage, is_matched);
    -- A row that was deleted gets the defaults of the columns that were added since.
    inserts text[] = array(
        select format(
            $sql$insert into %s %s overriding system value select %s from %s s where side = 'old' and is_update = %L$sql$,
            t.relation, '(' || nullif(pg_temp.pgreel_list(t.tab, role, '%1$I'), '') || ')',
            pg_temp.pgreel_list(t.tab, role, 's.%2$s'), t.stage, role = 'written')
        from unnest(array['compared', 'written']) role);
    assignments text = pg_temp.pgreel_list(t.tab, 'updated', '%1$I = o.%2$s');
    changes_identity bool;
    last_change bigint;
begin
    execute format(
        $sql$select exists (select from %1$s s join %1$s o using (n)
             where s.side = 'new' and o.side = 'old' and (false %2$s))$sql$,
        t.stage, pg_temp.pgreel_list(t.tab, 'identity', ' or s.%2$s <> o.%2$s', '')) into changes_identity;
    if not changes_identity then
        begin
            call pg_temp.pgreel_write(remove || ' and not s.is_update', t.tab);
            if assignments <> '' then
                call pg_temp.pgreel_write(format(
                    $sql$update %s t set %s from %3$s s, %3$s o, pgreel_match m where %4$s and o.n = s.n and o.side = 'old'$sql$,
                    t.source, assignments, t.stage, is_matched), t.tab);
            end if;
            call pg_temp.pgreel_write(inserts[1]);
            return;
        exception when integrity_constraint_violation then
        end;
    end if;

    -- UPDATE can neither swap unique values nor set an identity. A writer that waited for a row which is deleted and
    -- inserted again would miss it, so writers wait for the table instead.
    execute format('lock table %s in exclusive mode', t.source);
    call pg_temp.pgreel_write(remove, t.tab);
    execute format('select coalesce(max(n), 0) from %s', t.stage) into last_change;
    for kind in reverse 2..1 loop
        return query select * from pg_temp.pgreel_insert(t.tab, inserts[kind], 1, last_change);
    end loop;
end $$;

-- The triggers that guard foreign keys are off, along with those that cascade. This returns the changes whose undoing
-- has left a row without its parent.
create or replace function pg_temp.pgreel_orphans(t pgreel_table) returns setof pgreel_conflict language plpgsql as $$
declare
    whole oid[] = t.relation::oid || array(select relid::oid from pg_partition_ancestors(t.relation));
    key record;
begin
    for key in
        select conname, conrelid::regclass as child, confrelid::regclass as parent, own.side,
            own.relation = any(whole) as covers_all, to_jsonb(c) @> '{"conperiod": true}' as is_temporal, parts.*
        from pg_constraint c,
        lateral (values ('old', conrelid), ('new', confrelid)) own (side, relation),
        lateral (
            select string_agg('s.c' || place, ', ') as staged, string_agg('other.c' || place, ', ') as other,
                string_agg(format('p.%I %s s.c%s %s', p.attname, equals.name, place, collating), ' and ') as has_parent,
                string_agg(format('s.c%s %s %s c.%I', place, collating, equals.name, f.attname), ' and ') as has_child
            from unnest(conkey, confkey, conpfeqop) part (child, parent, operator)
            join pg_attribute f on (f.attrelid, f.attnum) = (conrelid, part.child)
            join pg_attribute p on (p.attrelid, p.attnum) = (confrelid, part.parent)
            join pgreel_column k on k.tab = t.tab and k.name = case own.side when 'old' then f.attname else p.attname end
            join pg_operator o on o.oid = part.operator,
            format('operator(%s.%s)', oprnamespace::regnamespace, oprname) equals (name),
            concat('collate ' || nullif(nullif(p.attcollation, f.attcollation), 0)::regcollation) collating) parts
        where contype = 'f' and conparentid = 0 and not to_jsonb(c) @> '{"conenforced": false}'
            and own.relation = any(whole || array(select relid::oid from pg_partition_tree(t.relation)))
    loop
        if key.is_temporal then
            raise 'foreign key % of table % has a PERIOD, which this script cannot check', key.conname, key.child
                using hint = 'pgreel extract --as loads the table as it was beside this one.';
        end if;
        return query execute format($sql$
            with suspects as materialized (
                select s.* from %1$s s
                where s.side = $2 and num_nulls(%2$s) = 0
                and not exists (
                    select from %1$s other
                    where %8$L and other.n = s.n and other.side <> s.side and row(%3$s)::text = row(%2$s)::text))
            , parentless as materialized (
                select * from suspects s where not exists (select from %4$s p where %5$s for key share))
            select $1, s.n, $3 from parentless s where exists (select from %6$s c where %7$s)
            $sql$, t.stage, key.staged, key.other, pg_temp.pgreel_source(key.parent), key.has_parent,
            pg_temp.pgreel_source(key.child), key.has_child, key.covers_all)
            using t.tab, key.side, case key.side
                when 'old' then format('refers to a row of %s that is gone (%I)', key.parent, key.conname)
                else format('is still referred to by a row of %s (%I)', key.child, key.conname) end;
    end loop;
end $$;
