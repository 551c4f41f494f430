#!/bin/bash
cat > server.pl <<'END'
use IO::Socket::INET;

$SIG{PIPE} = "IGNORE";
my $server = IO::Socket::INET->new(LocalPort => 8000, Listen => 8, ReuseAddr => 1) or die $!;
exit if fork;    # The script ends once the port is open, and its child serves.
while (my $client = $server->accept) {
    print $client uc <$client>;
}
END
perl server.pl > server.log 2>&1
