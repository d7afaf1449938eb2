from pagecast.cli.commands import main

main()
