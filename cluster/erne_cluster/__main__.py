from erne_cluster.cli.main import main

main()
