-- The statements that make the relations of `member` under their new names. Every table is made and filled by itself,
-- and gets its own indexes. Attaching it then matches those with its parent's.
relation as (
    select m.schema, m.name, m.depth, c.*, is_original from member m join pg_class c using (oid), form),
tab as (select * from relation where relkind <> 'S'),
col as (
    select t.name, t.is_original, a.*, y.typcollation, y.typstorage, d.oid as default_oid,
        pg_get_expr(adbin, adrelid) as expression
    from tab t join pg_attribute a on attrelid = t.oid and attnum > 0 and not attisdropped
    join pg_type y on y.oid = atttypid
    left join pg_attrdef d on (adrelid, adnum) = (attrelid, attnum)),
idx as (
    select t.name as table_name, t.is_original, i.*, x.relname, x.reltablespace,
        exists (select from pg_constraint where (conrelid, conindid) = (t.oid, x.oid) and contype in ('p', 'u', 'x'))
            as is_constraint,
        substr(pg_get_indexdef(x.oid), 1 + length(format('CREATE %sINDEX %I ON %s%s ',
            case when indisunique then 'UNIQUE ' end, x.relname, case x.relkind when 'I' then 'ONLY ' end,
            t.oid::regclass))) as definition
    from tab t join pg_index i on indrelid = t.oid and indisvalid join pg_class x on x.oid = indexrelid),
seq as (
    select s.oid, s.name, c.name as table_name, attname, attidentity, deptype, seqtypid,
        format('increment %s minvalue %s maxvalue %s start %s cache %s %scycle',
            seqincrement, seqmin, seqmax, seqstart, seqcache, case when not seqcycle then 'no ' end) as options
    from relation s join pg_sequence on seqrelid = s.oid
    join pg_depend on (classid, objid, refclassid) = ('pg_class'::regclass, s.oid, 'pg_class'::regclass)
        and deptype in ('a', 'i')
    join col c on (attrelid, attnum) = (refobjid, refobjsubid)),
original as (select * from tab where is_original),

statement (step, rank, text) as (
    select 1, depth, format('call pg_temp.pgreel_make_room(%L, %L)', schema, name) from relation
    union all
    values (0, 0, 'call pg_temp.pgreel_provide(is_last_chance => false)'),
        (4, 0, 'call pg_temp.pgreel_provide(is_last_chance => true)')

    union all
    select 2, depth, format(E'create %stable %s (%s\n)%s%s%s%s',
        case when relpersistence = 'u' and relkind = 'r' then 'unlogged ' end, name,
        (select string_agg(format(E'\n    %I %s%s%s%s', attname, format_type(atttypid, atttypmod),
            ' collate ' || nullif(attcollation, typcollation)::regcollation,
            ' generated always as (' || expression || case attgenerated when 's' then ') stored' when 'v' then ') virtual' end,
            -- From PostgreSQL 18 on, this is a constraint with a name.
            case when attnotnull and not exists (
                select from pg_constraint where conrelid = t.oid and contype = 'n' and conkey = array[attnum]
            ) then ' not null' end), ',' order by attnum)
         from col where attrelid = t.oid),
        ' partition by ' || pg_get_partkeydef(t.oid),
        (select format(' using %I', amname) from pg_am a where a.oid = relam and amname <> 'heap'),
        (select ' with (' || string_agg(format('%s%I = %L', prefix, option_name, option_value), ', ') || ')'
         from (values ('', reloptions), ('toast.', (select c.reloptions from pg_class c where c.oid = t.reltoastrelid)))
             o (prefix, list), pg_options_to_table(list)),
        (select format(' tablespace %I', spcname) from pg_tablespace s where s.oid = reltablespace and is_original))
    from tab t

    union all
    select 3, attnum, format('alter table only %s alter %I set %s', name, attname, setting)
    from col, unnest(array[
        'storage ' || case nullif(attstorage, typstorage)
            when 'p' then 'plain' when 'e' then 'external' when 'm' then 'main' when 'x' then 'extended' end,
        'compression ' || case attcompression when 'p' then 'pglz' when 'l' then 'lz4' end,
        'statistics ' || nullif(attstattarget, -1),
        (select '(' || string_agg(format('%I = %L', option_name, option_value), ', ') || ')'
         from pg_options_to_table(attoptions))]) setting
    where setting is not null

    -- The rows are loaded before step 10, and meet the checks as they come. The name of an index is taken while the
    -- original exists, so a copy's get new ones.
    union all
    select case when contype = 'c' and convalidated then 5 else 10 end, (contype <> 'n')::int, format('alter table %s add %s%s', name,
        case when is_original or contype in ('c', 'n') then format('constraint %I ', conname) end,
        pg_get_constraintdef(k.oid))
    from tab t join pg_constraint k on conrelid = t.oid and contype in ('n', 'c', 'p', 'u', 'x')

    union all
    select 11, 0, format('create %sindex %son %s %s', case when indisunique then 'unique ' end,
        case when is_original then format('%I ', relname) end, table_name, definition)
    from idx where not is_constraint

    -- From the top down, since a partition takes its identity columns from above and does not hand them on. A default
    -- partition comes last, or it would be read again for each other one.
    union all
    select 12, 2 * t.depth + (pg_get_expr(relpartbound, t.oid) is not distinct from 'DEFAULT')::int,
        case when p.oid is not null then tie
        else format('call pg_temp.pgreel_tie(%L, null, %L)', inhparent::regclass, tie) end
    from tab t join pg_inherits on inhrelid = t.oid left join member p on p.oid = inhparent,
    coalesce(p.name, inhparent::regclass::text) parent,
    lateral (select case when relispartition
        then format('alter table %s attach partition %s %s', parent, t.name, pg_get_expr(relpartbound, t.oid))
        else format('alter table %s inherit %s', t.name, parent) end) s (tie)
    where p.oid is not null or is_original

    union all
    select 13, 0, case deptype
        when 'a' then format('create sequence %s as %s %s', name, seqtypid::regtype, options)
        else format('alter table %s alter %I add generated %s as identity (sequence name %s %s)', table_name, attname,
            case attidentity when 'a' then 'always' else 'by default' end, name, options) end
    from seq

    union all
    select 14, 0, format('alter sequence %s owned by %s.%I', name, table_name, attname) from seq where deptype = 'a'

    -- A copy draws on its own sequences, and on no other.
    union all
    select 15, attnum, format('alter table only %s alter %I set default %s', c.name, attname, value)
    from col c, lateral (select case
        when is_original or not exists (
            select from pg_depend join pg_sequence on seqrelid = refobjid
            where (classid, objid, refclassid) = ('pg_attrdef'::regclass, default_oid, 'pg_class'::regclass))
        then expression
        else (select format('nextval(%L::regclass)', s.name) from seq s
              where expression = format('nextval(''%s''::regclass)', replace(s.oid::regclass::text, '''', '''''')))
        end) d (value)
    where attgenerated = '' and value is not null

    union all
    select 16, 0, format('call pg_temp.pgreel_close(''table'', %L)', name) from relation

    union all
    select 17, 0, format('comment on table %s is %L', name, description)
    from tab t join pg_description on (objoid, classoid, objsubid) = (t.oid, 'pg_class'::regclass, 0)
    union all
    select 17, attnum, format('comment on column %s.%I is %L', name, attname, description)
    from col join pg_description on (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)

    -- What follows ties a table to others or to roles, so a copy has none of it.
    union all
    select 20, 0, format('alter table %s add constraint %I %s', name, conname, pg_get_constraintdef(k.oid))
    from original t join pg_constraint k on conrelid = t.oid and contype = 'f' and conparentid = 0

    union all
    select 21, 0, format('call pg_temp.pgreel_tie(%L, %L, %L)', conrelid::regclass, conname,
        format('alter table %s add constraint %I %s', conrelid::regclass, conname, pg_get_constraintdef(k.oid)))
    from original t join pg_constraint k on confrelid = t.oid and contype = 'f' and conparentid = 0
    where conrelid not in (select oid from member)

    union all
    select 22, 0, pg_get_triggerdef(g.oid)
    from original t join pg_trigger g on tgrelid = t.oid and not tgisinternal and tgparentid = 0
    union all
    select 22, 0, rtrim(pg_get_ruledef(r.oid), ';') from original t join pg_rewrite r on ev_class = t.oid
    union all
    select 22, 0, pg_get_statisticsobjdef(s.oid) from original t join pg_statistic_ext s on stxrelid = t.oid
    union all
    select 22, 0, format('create policy %I on %s as %s for %s to %s%s%s', polname, name,
        case when polpermissive then 'permissive' else 'restrictive' end,
        case polcmd when 'r' then 'select' when 'a' then 'insert' when 'w' then 'update' when 'd' then 'delete' else 'all' end,
        (select string_agg(case role when 0 then 'public' else role::regrole::text end, ', ') from unnest(polroles) role),
        ' using (' || pg_get_expr(polqual, polrelid) || ')', ' with check (' || pg_get_expr(polwithcheck, polrelid) || ')')
    from original t join pg_policy on polrelid = t.oid

    union all
    select 23, depth, format('alter table only %s %s %s', name,
        case state when 'D' then 'disable' when 'A' then 'enable always' else 'enable replica' end, what)
    from original t, lateral (
        select format('trigger %I', tgname), tgenabled from pg_trigger where tgrelid = t.oid and not tgisinternal
        union all select format('rule %I', rulename), ev_enabled from pg_rewrite where ev_class = t.oid) s (what, state)
    where state <> 'O'

    union all
    select 24, 0, format('alter index %s.%I set tablespace %I', t.relnamespace::regnamespace, i.relname, spcname)
    from original t join idx i on indrelid = t.oid join pg_tablespace s on s.oid = i.reltablespace

    union all
    select 25, depth, format('alter table only %s %s', name, action)
    from original t, unnest(array[
        'of ' || nullif(reloftype, 0)::regtype,
        'replica identity ' || case relreplident when 'f' then 'full' when 'n' then 'nothing' when 'i' then
            (select format('using index %I', i.relname) from idx i where indrelid = t.oid and indisreplident) end,
        (select format('cluster on %I', i.relname) from idx i where indrelid = t.oid and indisclustered),
        case when relrowsecurity then 'enable row level security' end,
        case when relforcerowsecurity then 'force row level security' end,
        'owner to ' || relowner::regrole]) action
    where action is not null

    union all
    select 26, 0, format('grant %s%s on %s to %s%s', privilege_type, columns, name,
        case grantee when 0 then 'public' else grantee::regrole::text end, case when is_grantable then ' with grant option' end)
    from relation r, lateral (
        select '', relacl union all select format(' (%I)', attname), attacl from col where attrelid = r.oid) l (columns, acl),
    aclexplode(acl)
    where is_original and grantee <> relowner

    union all
    select distinct 30, 0, pg_describe_object(
        case classid when 'pg_rewrite'::regclass then 'pg_class'::regclass else classid end, coalesce(ev_class, objid), 0)
    from original t join pg_depend on (refclassid, refobjid) = ('pg_class'::regclass, t.oid)
    left join pg_rewrite r on classid = 'pg_rewrite'::regclass and r.oid = objid
    where classid in ('pg_publication_rel'::regclass, 'pg_proc'::regclass) or ev_class not in (select oid from member))

select case when step < 10 then 'before rows' when step < 30 then 'after rows' else 'left out' end, text
from statement order by step, rank, text
