set -euo pipefail
cd ~/envfleet
cloud=$(venv/bin/python -c 'import json, os; print(json.loads(os.environ["SKYPILOT_CLUSTER_INFO"])["cloud"].lower())')
flags=(--id "${ENVFLEET_NODE:-node-$SKYPILOT_NODE_RANK}" --host 0.0.0.0 --port @PORT@ --port-file "$PWD/port" --on-skypilot)
@FLAGS@
case $cloud:$ENVFLEET_SPOT in aws:1 | gcp:1 | azure:1) flags+=(--spot "$cloud") ;; esac
# The machine is the fleet's own if a cloud made it and the fleet was its first job.
case $cloud:${SKYPILOT_TASK_ID##*_} in kubernetes:* | ssh:* | slurm:*) ;; *:1) touch rented ;; esac
[ ! -e rented ] || flags+=(--rented)

cat >supervise <<'END'
# A later job on this machine takes over: it stops the agent, and this script then leaves the power on.
echo $$ >supervisor
exec 9>lock
flock -n 9 || { kill -INT "$(cat agent)"; flock 9; }
rm -f port; export ENVFLEET_HOME=$PWD/home
set -m; "$(readlink venv)/bin/python" -m envfleet node "$@" </dev/null 9>&- & agent=$!; set +m; echo $agent >agent
answers() { curl -sk --noproxy '*' -m 20 -o /dev/null "https://$1:@PORT@/health"; }
(
  until [ -e port ] || ((SECONDS > 600)); do sleep 1; done; [ ! -e port ] || echo "@LISTENING@"
  # A frozen agent cannot keep its own time limits.
  for ((seen = SECONDS; SECONDS - seen < 600;)); do sleep 30; ! answers 127.0.0.1 || seen=$SECONDS; done
  ! command -v curl >/dev/null || kill -KILL $agent
) </dev/null 9>&- & watchdog=$!
wait $agent; echo $? >"$STATUS"; kill $watchdog; exec </dev/null 9>&-
# Autodown runs on the head, so the head stays while others serve. Powering off is for when it never comes.
[ "$SKYPILOT_NODE_RANK" != 0 ] || for ip in $SKYPILOT_NODE_IPS; do while answers "$ip"; do sleep 30; done; done
sleep "$ENVFLEET_POWER_OFF_AFTER"
[ ! -e rented ] || [ "$(cat supervisor)" != $$ ] || shutdown -h now
END

# As root, so that rollouts can be sandboxed. Detached, so that it outlives a lost head, which kills every job.
as_root=; [ "$(id -u)" = 0 ] || ! sudo -nE true 2>/dev/null || as_root='sudo -nEH'
log=$(mktemp "$PWD/log.XXXXXX"); export STATUS=$log.status
exec 8<"$log"; flock 8  # Held by the supervisor until its agent ends, however that happens.
$as_root env PATH="$PATH:/usr/sbin:/sbin" setsid -f bash supervise "${flags[@]}" <&8 >>"$log" 2>&1 8<&-
exec 8<&-
flock "$log" true & tail -n +1 -f --pid $! "$log"
status=$(cat "$STATUS")
# One node's failure makes SkyPilot end the job everywhere, which is right only while the fleet is starting.
[ "$SKYPILOT_NUM_NODES" = 1 ] || [ "$status" = 1 ] || status=0
exit "$status"
