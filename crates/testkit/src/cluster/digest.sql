set timezone = 'UTC';
select format('select %L, count(*), sum(hashtextextended(t::text, 0)::numeric) from %s t',
              current_database() || '.' || oid::regclass, oid::regclass)
from pg_class where relkind in ('r', 'm') and relpersistence = 'p' and relispopulated and oid >= 16384
order by oid::regclass::text \gexec
