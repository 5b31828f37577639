-- What the relations of `member` are made from, and a cascading drop may have taken along: extensions, types, functions
-- and shared sequences. Each comes with a test of whether it exists, and the statements that make it.
need (class, oid) as (
    select 'pg_class'::regclass::oid, oid from member
    union
    select next.* from need n, form, lateral (
        -- What it uses. Other tables are not followed, and a copy draws on no shared sequence.
        select refclassid, refobjid from pg_depend d
        where (classid, objid) = (n.class, n.oid)
            and (deptype = 'e' or not exists (
                select from pg_depend e where (e.classid, e.objid, e.deptype) = (n.class, n.oid, 'e')))
            and (refclassid = any('{pg_type, pg_proc, pg_extension}'::regclass[])
                or refclassid = 'pg_class'::regclass and is_original and refobjid in (select seqrelid from pg_sequence))
        -- Its parts.
        union all
        select classid, objid from pg_depend
        where (refclassid, refobjid) = (n.class, n.oid) and deptype in ('a', 'i')
            and not exists (select from pg_depend e where (e.classid, e.objid, e.deptype) = (n.class, n.oid, 'e'))
            and case classid
                when 'pg_class'::regclass then (select relkind in ('i', 'I', 'c') from pg_class c where c.oid = objid)
                when 'pg_attrdef'::regclass then true
                when 'pg_constraint'::regclass then true
                else is_original and classid = any('{pg_trigger, pg_policy, pg_rewrite, pg_statistic_ext}'::regclass[]) end
    ) next),
own as (
    select * from need n where not exists (select from pg_depend where (classid, objid, deptype) = (n.class, n.oid, 'e'))),

object (kind, name, schema, finder, definition, owner, acl, sequence) as (
    select 'extension', quote_ident(extname), extnamespace, null,
        format('create extension %I schema %s', extname, extnamespace::regnamespace), null::oid, null::aclitem[], null
    from need n join pg_extension x on (n.class, n.oid) = (x.tableoid, x.oid)

    union all
    select 'type', t.oid::regtype::text, typnamespace, 'to_regtype', case typtype
        when 'e' then format('create type %s as enum (%s)', t.oid::regtype,
            (select string_agg(quote_literal(enumlabel), ', ' order by enumsortorder) from pg_enum where enumtypid = t.oid))
        when 'c' then format('create type %s as (%s)', t.oid::regtype,
            (select string_agg(format('%I %s%s', attname, format_type(atttypid, atttypmod),
                ' collate ' || nullif(attcollation, y.typcollation)::regcollation), ', ' order by attnum)
             from pg_attribute join pg_type y on y.oid = atttypid where attrelid = t.typrelid and not attisdropped))
        else format('create domain %s as %s%s%s%s', t.oid::regtype, format_type(typbasetype, typtypmod),
            ' collate ' || nullif(typcollation, (select b.typcollation from pg_type b where b.oid = t.typbasetype))::regcollation,
            ' default ' || pg_get_expr(typdefaultbin, 0), case when typnotnull then ' not null' end) end
        || coalesce((select string_agg(format('; alter domain %s add constraint %I %s', t.oid::regtype, conname,
                pg_get_constraintdef(k.oid)), '')
            from pg_constraint k where contypid = t.oid and contype = 'c' and convalidated), ''),
        typowner, null, null
    from own n join pg_type t on (n.class, n.oid) = (t.tableoid, t.oid)
    where typtype in ('e', 'd') or (select relkind = 'c' from pg_class c where c.oid = typrelid)

    union all
    select 'function', p.oid::regprocedure::text, pronamespace, 'to_regprocedure', pg_get_functiondef(p.oid),
        proowner, coalesce(proacl, acldefault('f', proowner)), null
    from own n join pg_proc p on (n.class, n.oid) = (p.tableoid, p.oid) where prokind = 'f'

    union all
    select 'sequence', c.oid::regclass::text, relnamespace, 'to_regclass',
        format('create sequence %s as %s increment %s minvalue %s maxvalue %s start %s cache %s %scycle', c.oid::regclass,
            seqtypid::regtype, seqincrement, seqmin, seqmax, seqstart, seqcache, case when not seqcycle then 'no ' end),
        relowner, coalesce(relacl, acldefault('s', relowner)), c.oid::regclass::text
    from own n join pg_class c on (n.class, n.oid) = (c.tableoid, c.oid) join pg_sequence on seqrelid = c.oid
    where c.oid not in (select oid from member) and relpersistence = 'p')

select kind, name, nspname, finder, concat_ws(E';\n', definition,
    case when acl is not null then format('call pg_temp.pgreel_close(%L, %L)', kind, name) end,
    format('alter %s %s owner to ', kind, name) || owner::regrole,
    (select string_agg(format('grant %s on %s %s to %s%s', privilege_type, kind, name,
        case grantee when 0 then 'public' else grantee::regrole::text end,
        case when is_grantable then ' with grant option' end), E';\n')
     from aclexplode(acl) where grantee <> owner)), sequence
from object join pg_namespace s on s.oid = schema
where nspname <> 'pg_catalog' order by kind, name
