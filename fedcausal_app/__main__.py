from fedcausal_app.cli import main

main()
